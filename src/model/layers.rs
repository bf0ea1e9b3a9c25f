//! Layers with parameters, each backward beside its forward. A layer gives its result as many rows as its input has.

use super::batch::Capacity;
use super::context::{Context, MOST_TOGETHER, Site};
use super::lora::Adapter;
use super::parameters::{Init, Layout, ParameterId, ParameterList};
use crate::Result;
use crate::backend::{
    self, Attended, AttentionShape, Form, Ids, Lookup, Memory, Output, Product, Shape, Tensor, Then, WeightDropout,
    Window,
};
use crate::formats::config::Config;

#[derive(Clone, Copy)]
pub(super) struct Embedding {
    pub table: ParameterId,
    /// As in [`Lookup`].
    pub scale: f32,
    pub padding: Option<u32>,
}

impl Embedding {
    fn lookup(self, ids: &Ids) -> Lookup<'_> {
        Lookup { ids, scale: self.scale, padding: self.padding }
    }

    pub fn forward(self, cx: &Context, out: Output, ids: &Ids) -> Result<()> {
        cx.backend.embedding(out, &cx.weights[self.table], self.lookup(ids))
    }

    pub fn backward(self, cx: &mut Context, d_out: &Tensor, ids: &Ids) -> Result<()> {
        let (backend, [d_table]) = (cx.backend, cx.gradients([Some(self.table)]));
        d_table.map_or(Ok(()), |d_table| backend.embedding_backward(d_table, d_out, self.lookup(ids)))
    }
}

pub(super) fn add_bias(list: &mut ParameterList, name: &str, width: usize) -> ParameterId {
    list.add(format!("{name}.bias"), (1, width), Layout::Vector, Init::Constant(0.0))
}

#[derive(Clone, Copy)]
pub(super) struct Linear {
    pub weight: ParameterId,
    bias: Option<ParameterId>,
    adapter: Option<Adapter>,
    /// Its input depends only on the parameters before this one.
    upstream: ParameterId,
}

impl Linear {
    /// `shape` is [outputs, inputs].
    pub fn new(
        list: &mut ParameterList,
        name: &str,
        shape: Shape,
        layout: Layout,
        deviation: f32,
        has_bias: bool,
    ) -> Self {
        let weight = list.add(format!("{name}.weight"), shape, layout, Init::Normal(deviation));
        Self {
            weight,
            upstream: weight,
            bias: has_bias.then(|| add_bias(list, name, shape.0)),
            adapter: Adapter::new(list, name, shape),
        }
    }

    /// For a layer with the same input as an earlier one.
    pub fn beside(self, earlier: Self) -> Self {
        Self { upstream: earlier.upstream, ..self }
    }

    /// The products that are left of some layers' forward pass, once their adapters' first halves have run.
    pub fn products<'c, const N: usize>(
        layers: [Self; N],
        cx: &'c mut Context,
        inputs: [&'c Tensor; N],
    ) -> Result<[Product<'c>; N]> {
        Adapter::forward(layers.map(|layer| layer.adapter), cx, inputs)?;
        let cx: &'c Context = cx;
        Ok(std::array::from_fn(|nth| {
            let Self { weight, bias, adapter, .. } = layers[nth];
            let (bias, low_rank) =
                (bias.map(|bias| &cx.weights[bias]), adapter.map(|adapter| adapter.forward_operands(cx)));
            let planned_rows = cx.batch.planned_rows;
            Product { low_rank, bias, planned_rows, ..Product::new(Form::Forward, inputs[nth], &cx.weights[weight]) }
        }))
    }

    pub fn forward(self, cx: &mut Context, out: &mut Tensor, x: &Tensor, then: Then) -> Result<()> {
        let (backend, [product]) = (cx.backend, Self::products([self], cx, [x])?);
        backend.matmul(Output::overwrite(out.with_rows(x.rows())), Product { then, ..product })
    }

    /// Ends a branch: `out = residual + dropout(layer(x))`.
    pub fn forward_onto(
        self,
        cx: &mut Context,
        out: &mut Tensor,
        x: &Tensor,
        residual: &Tensor,
        site: Site,
    ) -> Result<()> {
        let Some(mask) = cx.mask(site) else { return self.forward(cx, out, x, Then::AddTo(residual)) };
        self.forward(cx, out, x, Then::Nothing)?;
        cx.dropout(out, mask, Some(residual))
    }

    /// Whether nothing that made its input trains. The backward pass then ends here, with no `d_x`.
    pub fn is_lowest(self, cx: &Context) -> bool {
        !cx.trains_before(self.upstream)
    }

    /// The gradients of all that trains in some layers.
    pub fn parameters_backward<const N: usize>(
        layers: [Self; N],
        cx: &mut Context,
        d_outs: [&Tensor; N],
        inputs: [&Tensor; N],
    ) -> Result<()> {
        Adapter::backward(layers.map(|layer| layer.adapter), cx, d_outs, inputs)?;
        let (backend, mut ids) = (cx.backend, [None; 2 * MOST_TOGETHER]);
        ids.iter_mut()
            .zip(layers.iter().flat_map(|layer| [Some(layer.weight), layer.bias]))
            .for_each(|(to, id)| *to = id);
        let (mut gradients, mut products) = (cx.gradients(ids).into_iter(), [const { None }; N]);
        for ((product, d_out), x) in products.iter_mut().zip(d_outs).zip(inputs) {
            match (gradients.next().flatten(), gradients.next().flatten()) {
                (Some(d_weight), d_bias) => {
                    let then = d_bias.map_or(Then::Nothing, |d_bias| Then::SumColumns(d_bias.tensor));
                    *product = Some((d_weight, Product { then, ..Product::new(Form::WeightGradient, d_out, x) }));
                }
                (None, Some(d_bias)) => backend.column_sums(d_bias, d_out)?,
                (None, None) => {}
            }
        }
        backend.matmuls(&mut products.into_iter().flatten())
    }

    /// After that: the product that is its input's gradient.
    pub fn input_gradient<'c>(self, cx: &'c Context, d_out: &'c Tensor) -> Product<'c> {
        let low_rank = self.adapter.map(|adapter| adapter.backward_operands(cx));
        Product { low_rank, ..Product::new(Form::InputGradient, d_out, &cx.weights[self.weight]) }
    }

    /// `then` carries `d_x` on through the activation that made `x`.
    pub fn backward(self, cx: &mut Context, d_x: Output, d_out: &Tensor, x: &Tensor, then: Then) -> Result<()> {
        Self::parameters_backward([self], cx, [d_out], [x])?;
        if self.is_lowest(cx) {
            return Ok(());
        }
        cx.backend.matmul(d_x.with_rows(x.rows()), Product { then, ..self.input_gradient(cx, d_out) })
    }

    /// The gradient of an input that several layers take, each with its `d_out`.
    pub fn sum_input_gradients<const N: usize>(cx: &Context, d_x: Output, terms: [(Self, &Tensor); N]) -> Result<()> {
        let d_x = d_x.with_rows(terms[0].1.rows());
        cx.backend.matmul_sum(d_x, &mut terms.into_iter().map(|(layer, d_out)| layer.input_gradient(cx, d_out)))
    }
}

/// Causal attention among each sequence's rows. Only the context's selection asks.
#[derive(Clone, Copy)]
pub(super) struct Attention(AttentionShape);

/// Its input and output. Q is the width of all queries, and K that of all keys, or of all values.
pub(super) struct Attending {
    pub qkv: Tensor,  // [N, Q + 2K]
    pub out: Tensor,  // [M, Q]
    log_sums: Tensor, // [M, heads]
}

/// What its backward pass writes.
pub(super) struct AttentionGradient {
    pub d_qkv: Tensor,
    workspace: Tensor,
}

impl Attending {
    /// As [`Activations::each`](super::block::Activations::each).
    pub fn each(&mut self) -> [(&mut Tensor, bool); 3] {
        [(&mut self.qkv, true), (&mut self.out, false), (&mut self.log_sums, false)]
    }
}

impl Attention {
    /// `scale` multiplies each score.
    pub fn new(&Config { heads, kv_heads, head_size, .. }: &Config, scale: f32, window: Option<Window>) -> Self {
        Self(AttentionShape { heads, kv_heads, head_size, scale, window, dropout: None, decodes: false })
    }

    pub fn buffers(self, memory: &mut Memory, rows: usize) -> Result<Attending> {
        let width = self.0.query_width();
        let [qkv, out, log_sums] = memory.tensors(rows, [width + self.0.kv_width(), width, self.0.heads])?;
        Ok(Attending { qkv, out, log_sums })
    }

    pub fn gradient_buffers(self, memory: &mut Memory, capacity: Capacity) -> Result<AttentionGradient> {
        let (rows, cols) = memory.backend.attention_workspace(capacity.backward_rows(), self.0);
        let d_qkv = memory.tensor(capacity.backward_rows(), self.0.query_width() + self.0.kv_width())?;
        Ok(AttentionGradient { d_qkv, workspace: memory.tensor(rows, cols)? })
    }

    fn arguments<'a>(self, cx: &Context<'a>) -> backend::Attention<'a> {
        let masks = cx.mask(Site::AttentionWeights).zip(cx.batch.dropout);
        let dropout =
            masks.map(|(mask, masks)| WeightDropout { mask, len: masks.len, first_sequence: masks.first_sequence });
        backend::Attention {
            shape: AttentionShape { dropout, decodes: cx.batch.planned_rows == Some(1), ..self.0 },
            sequences: &cx.batch.sequences,
            target_rows: cx.selection,
        }
    }

    pub fn forward(self, cx: &Context, a: &mut Attending, cache: Option<&mut Tensor>) -> Result<()> {
        let [out, log_sums] = [&mut a.out, &mut a.log_sums].map(|tensor| tensor.with_rows(cx.output_rows()));
        cx.backend.attention(out, log_sums, &a.qkv, cache, self.arguments(cx))
    }

    pub fn backward(
        self,
        cx: &Context,
        to: &mut AttentionGradient,
        d_out: &Tensor,
        Attending { qkv, out, log_sums }: &Attending,
    ) -> Result<()> {
        let (d_qkv, attended) = (to.d_qkv.with_rows(qkv.rows()), Attended { qkv, out, log_sums });
        cx.backend.attention_backward(d_qkv, &mut to.workspace, d_out, attended, self.arguments(cx))
    }
}
