//! Matrices on a device, and the operations that the models are made of, for networks of your own.
//!
//! ```
//! use tilegrad::ops::{Activation, Matrix, Product};
//! use tilegrad::{Device, block_on};
//!
//! let device = Device::cpu()?;
//! let x = Matrix::from_values(&device, 1, 2, &[1.0, 2.0])?;
//! let weight = Matrix::from_values(&device, 2, 2, &[3.0, 4.0, -5.0, 1.0])?; // one row for each output
//! let (mut y, mut values) = (Matrix::zeros(&device, 1, 2)?, [0.0; 2]);
//! y.set(Product::with_transpose(&x, &weight).activation(Activation::Relu))?;
//! block_on(y.read(&mut values))?;
//! assert_eq!(values, [11.0, 0.0]);
//! # Ok::<(), tilegrad::Error>(())
//! ```
//!
//! Operations allocate nothing. Put a loop of small ones inside [`Device::run`].

use crate::backend::{self, Form, Memory, Output, Tensor, Then};
use crate::error::ensure;
use crate::{Device, Result};
pub use tilegrad_native::Activation;

/// A row-major f32 matrix on a device.
pub struct Matrix {
    tensor: Tensor,
    device: Device,
}

/// `scale * a · b + bias`, then an activation or its slope. [`Matrix::set`] or [`Matrix::add`] computes it.
#[must_use]
pub struct Product<'a> {
    form: Form,
    operands: [&'a Matrix; 2],
    scale: f32,
    bias: Option<&'a Matrix>,
    finish: Finish<'a>,
}

enum Finish<'a> {
    Nothing,
    Activate(Activation, Option<&'a mut Matrix>),
    Slope(Activation, &'a Matrix),
}

impl<'a> Product<'a> {
    fn of(form: Form, a: &'a Matrix, b: &'a Matrix) -> Self {
        Self { form, operands: [a, b], scale: 1.0, bias: None, finish: Finish::Nothing }
    }

    /// `a · b`: how a gradient goes back through a layer.
    pub fn new(a: &'a Matrix, b: &'a Matrix) -> Self {
        Self::of(Form::InputGradient, a, b)
    }

    /// `a · bᵀ`: a layer's forward pass.
    pub fn with_transpose(a: &'a Matrix, b: &'a Matrix) -> Self {
        Self::of(Form::Forward, a, b)
    }

    /// `aᵀ · b`: the gradient of a layer's weights.
    pub fn of_transpose(a: &'a Matrix, b: &'a Matrix) -> Self {
        Self::of(Form::WeightGradient, a, b)
    }

    /// Multiplies the product, before the bias.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Adds one row to every row.
    pub fn bias(self, bias: &'a Matrix) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Ends with `activation`.
    pub fn activation(self, activation: Activation) -> Self {
        Self { finish: Finish::Activate(activation, None), ..self }
    }

    /// Ends with `activation`, and keeps what went into it in `input`, for [`Product::slope`].
    pub fn activation_keeping(self, activation: Activation, input: &'a mut Matrix) -> Self {
        Self { finish: Finish::Activate(activation, Some(input)), ..self }
    }

    /// Ends by multiplying with the slope of `activation` at `input`: its backward pass.
    pub fn slope(self, activation: Activation, input: &'a Matrix) -> Self {
        Self { finish: Finish::Slope(activation, input), ..self }
    }
}

impl Matrix {
    /// Neither size may be zero.
    pub fn zeros(device: &Device, rows: usize, cols: usize) -> Result<Self> {
        ensure!(rows > 0 && cols > 0, Usage, "a matrix cannot be {rows} × {cols}");
        Ok(Self { tensor: Memory::allocating(&*device.backend).tensor(rows, cols)?, device: device.clone() })
    }

    /// From `rows` × `cols` values.
    pub fn from_values(device: &Device, rows: usize, cols: usize, values: &[f32]) -> Result<Self> {
        let mut matrix = Self::zeros(device, rows, cols)?;
        matrix.write(values).map(|()| matrix)
    }

    /// Rows and columns.
    pub fn shape(&self) -> (usize, usize) {
        (self.tensor.rows(), self.tensor.cols())
    }

    /// Replaces all the values.
    pub fn write(&mut self, values: &[f32]) -> Result<()> {
        ensure!(values.len() == self.tensor.len(), Usage, "{} values do not fill a {self:?}", values.len());
        self.device.backend.write(&mut self.tensor, 0, values)
    }

    /// Copies all the values back, once earlier operations are done.
    pub async fn read(&self, values: &mut [f32]) -> Result<()> {
        ensure!(values.len() == self.tensor.len(), Usage, "{} values do not hold a {self:?}", values.len());
        self.device.backend.read(values, &self.tensor, 0).await
    }

    /// Becomes `product`.
    pub fn set(&mut self, product: Product) -> Result<()> {
        self.multiply(product, false)
    }

    /// Adds `product`. Any activation or slope applies to the sum.
    #[allow(clippy::should_implement_trait)] // it can fail, and works in place
    pub fn add(&mut self, product: Product) -> Result<()> {
        self.multiply(product, true)
    }

    /// Adds `factor` times `other`.
    pub fn add_scaled(&mut self, other: &Matrix, factor: f32) -> Result<()> {
        self.check(other, self.shape())?;
        self.device.backend.add_scaled(&mut self.tensor, &other.tensor, factor)
    }

    /// Adds the sum of the rows of `other` to this one row: the gradient of a bias.
    pub fn add_rows(&mut self, other: &Matrix) -> Result<()> {
        self.check(other, (other.shape().0, self.shape().1))?;
        self.check(self, (1, self.shape().1))?;
        self.device.backend.column_sums(Output::add_to(&mut self.tensor), &other.tensor)
    }

    fn check(&self, other: &Matrix, shape: (usize, usize)) -> Result<()> {
        ensure!(
            std::sync::Arc::ptr_eq(&self.device.backend, &other.device.backend),
            Usage,
            "the matrices are on different devices"
        );
        ensure!(
            other.shape() == shape,
            Usage,
            "a {other:?} was given where one of {} × {} is needed",
            shape.0,
            shape.1
        );
        Ok(())
    }

    fn multiply(
        &mut self,
        Product { form, operands: [a, b], scale, bias, finish }: Product,
        accumulate: bool,
    ) -> Result<()> {
        let product = backend::Product::new(form, &a.tensor, &b.tensor);
        let sizes @ [m, n, _] = product.sizes();
        let [a_shape, b_shape] = form.operand_shapes(sizes);
        [(a, a_shape), (b, b_shape), (&*self, (m, n))]
            .into_iter()
            .chain(bias.map(|bias| (bias, (1, n))))
            .try_for_each(|(matrix, shape)| self.check(matrix, shape))?;
        let then = match finish {
            Finish::Nothing => Then::Nothing,
            Finish::Activate(activation, None) => Then::Activate(activation, None),
            Finish::Activate(activation, Some(kept)) => {
                self.check(kept, (m, n)).map(|()| Then::Activate(activation, Some(&mut kept.tensor)))?
            }
            Finish::Slope(activation, input) => {
                self.check(input, (m, n)).map(|()| Then::Slope(activation, &input.tensor))?
            }
        };
        let product = backend::Product { scale, bias: bias.map(|bias| &bias.tensor), then, ..product };
        self.device.backend.matmul(Output { tensor: &mut self.tensor, accumulate }, product)
    }
}

impl std::fmt::Debug for Matrix {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "matrix of {} × {}", self.tensor.rows(), self.tensor.cols())
    }
}
