use crate::{
    Module, Tensor,
    error::ensure,
    ops::{Convolution, example},
    trace::site::op,
};

/// A convolution over as many spatial axes as its weight has, plain or transposed.
#[doc = example!(nn::Conv::new(Tensor::new([[[1.0, 1.0]]]), None).with(Convolution::new().stride(2)).forward(Tensor::new([[1.0, 2.0, 3.0, 4.0]])) => "[[3, 7]]")]
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct Conv {
    /// The kernel, laid out as [`Tensor::conv`] takes it.
    pub weight: Tensor,
    /// One for each output channel.
    #[axes(out)]
    pub bias: Option<Tensor>,
    /// Stride, padding and the rest.
    #[module(skip)]
    pub options: Convolution<'static>,
}

impl Conv {
    /// A layer with these weights and default options.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Conv {
        Conv { weight, bias, options: Convolution::new() }
    }

    /// The same weights with other options.
    pub fn with(self, options: Convolution<'static>) -> Conv {
        Conv { options, ..self }
    }

    /// Convolves `x`, which keeps its axes. [`Convolution::new`] says which are taken for its channels.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        op("Conv", &[x, self.weight], || {
            ensure!(
                x.dtype().is_float() || x.dtype() == self.weight.dtype(),
                "the input must be floats, or have the weight's dtype"
            );
            let channels = self.options.resolve(x.shape, self.weight.shape)?[0];
            let y = x.conv(self.weight.convert(x.dtype()), &self.options);
            self.bias
                .map_or(Ok(y), |bias| Ok(y + y.per_channel(channels, bias.convert(y.dtype()))?))
        })
    }
}
