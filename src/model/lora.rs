//! LoRA: beside a frozen weight W [out, in], a trained pair A [rank, in] and B [out, rank].

use super::network::Context;
use super::parameters::{Init, Layout, ParameterId, ParameterList};
use crate::backend::{Form, Output, Product, Shape, Tensor};
use crate::formats::peft::{HALVES, Lora, PREFIX};
use crate::{Model, Result};
use tilegrad_native::{MatMut, MatRef, Matmul};

#[derive(Clone, Copy)]
pub(super) struct Adapter {
    a: ParameterId,
    b: ParameterId,
    scale: f32,
}

fn names(layer: &str) -> [String; 2] {
    HALVES.map(|half| format!("{PREFIX}{layer}{half}"))
}

impl Adapter {
    /// `None` unless the list's LoRA targets this layer. B starts at zero, so training starts from the base.
    pub fn new(list: &mut ParameterList, layer: &str, (outputs, inputs): Shape) -> Option<Self> {
        let lora = list.lora.as_ref().filter(|lora| lora.targets.iter().any(|target| Lora::matches(target, layer)))?;
        let (rank, scale, [a, b]) = (lora.rank, lora.scale(), names(layer));
        let a = list.add(a, (rank, inputs), Layout::Matrix, Init::Uniform(1.0 / (inputs as f32).sqrt()));
        Some(Self { a, b: list.add(b, (outputs, rank), Layout::Matrix, Init::Constant(0.0)), scale })
    }

    /// `low = scale * x · Aᵀ`.
    fn down(self, cx: &mut Context, x: &Tensor) -> Result<()> {
        cx.backend.matmul(
            Output::overwrite(&mut cx.low_rank[0]),
            Product { scale: self.scale, ..Product::new(Form::Forward, x, &cx.weights[self.a]) },
        )
    }

    /// `out = low · Bᵀ`.
    pub fn forward(self, cx: &mut Context, out: &mut Tensor, x: &Tensor) -> Result<()> {
        self.down(cx, x)?;
        cx.backend.matmul(Output::overwrite(out), Product::new(Form::Forward, &cx.low_rank[0], &cx.weights[self.b]))
    }

    pub fn backward(self, cx: &mut Context, d_x: Output, d_out: &Tensor, x: &Tensor) -> Result<()> {
        self.down(cx, x)?; // cheaper to make again than to keep
        let Context { backend, weights, gradients, low_rank: [low, d_low], .. } = cx;
        backend.matmul(
            Output::overwrite(d_low),
            Product { scale: self.scale, ..Product::new(Form::InputGradient, d_out, &weights[self.b]) },
        )?;
        for (id, d_out, x) in [(self.b, d_out, &*low), (self.a, &*d_low, x)] {
            let gradient = gradients.as_mut().and_then(|gradients| gradients.of(id));
            gradient
                .map_or(Ok(()), |gradient| backend.matmul(gradient, Product::new(Form::WeightGradient, d_out, x)))?;
        }
        backend.matmul(d_x, Product::new(Form::InputGradient, d_low, &weights[self.a]))
    }
}

impl Model {
    /// A parameter's values as the device has them, with its adapter, if any, merged in f32.
    pub(super) async fn read_merged(&self, index: usize) -> Result<Vec<f32>> {
        let (parameter, backend) = (&self.parameters[index], self.backend());
        let mut values = backend.read_all(&self.weights.0[index]).await?;
        let halves = parameter
            .name
            .strip_suffix(".weight")
            .map(|layer| names(layer).map(|name| self.parameters.position(&name)));
        if let (Some([Some(a), Some(b)]), Some(lora)) = (halves, &self.parameters.lora) {
            let ((rows, cols), a, b) = (
                parameter.shape,
                backend.read_all(&self.weights.0[a]).await?,
                backend.read_all(&self.weights.0[b]).await?,
            );
            let product = Matmul::new(MatRef::new(&b, rows, lora.rank)?, MatRef::new(&a, lora.rank, cols)?);
            product.alpha(lora.scale()).beta(1.0).run(MatMut::new(&mut values, rows, cols)?)?;
        }
        Ok(values)
    }
}
