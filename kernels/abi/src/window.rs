//! Windows that slide over images: convolutions and pooling. All are since version 2, unless they say otherwise.
//!
//! A result is dense f32 `[images, height, width, channels]`. A signal is an image one pixel high.

use serde::{Deserialize, Serialize};

use crate::{Activation, Float, MapCall};

/// A packed filter's output channels are padded to a multiple of this.
pub const PACKED_CHANNELS: usize = 16;

/// How a window moves along one axis. Tap `t` of output `o` reads position
/// `o * stride + t * dilation - pad` of the input, whose pixels lie `spread` apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Slide {
    pub inputs: usize,
    pub outputs: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    /// Above 1 in a transposed convolution, whose stride is then 1.
    pub spread: usize,
    pub pad: i64,
    /// The padding at the end. Only the compiler needs it, to tell the outputs of a shorter input, so it is not encoded.
    #[serde(skip)]
    pub after: i64,
}

impl Slide {
    /// Along an axis that the window does not reach across.
    pub const fn pointwise(size: usize) -> Slide {
        Slide {
            inputs: size,
            outputs: size,
            taps: 1,
            stride: 1,
            dilation: 1,
            spread: 1,
            pad: 0,
            after: 0,
        }
    }
}

/// How a convolution is computed, which decides how its filter is packed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Method {
    /// As a matrix product.
    Direct,
    /// Each channel is a group of its own, with one output.
    Depthwise,
    /// Winograd's F(2x2, 3x3), for no stride, dilation or spread. Before version 6, for one group.
    Winograd2,
    /// F(4x4, 3x3), likewise.
    Winograd4,
    /// Since version 6. As a matrix product in bf16 with sums in f32, for an even number of inputs to a group.
    BF16,
    /// Since version 6. For a filter that [has narrow groups](Filter::has_narrow_groups).
    Grouped,
}

/// The sizes of a filter, and the method that it is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Filter {
    /// The outputs of all groups, the inputs of each, and the taps down and across.
    pub sizes: [usize; 4],
    /// How many groups the channels form.
    pub groups: usize,
    /// Its method.
    pub method: Method,
}

impl Filter {
    /// A matrix with one row for each output.
    pub const fn matrix([rows, columns]: [usize; 2], method: Method) -> Filter {
        Filter { sizes: [rows, columns, 1, 1], groups: 1, method }
    }

    /// Whether each of several groups has 2, 4 or 8 outputs, and no more inputs than that.
    pub fn has_narrow_groups(&self) -> bool {
        let [outputs, inputs, ..] = self.sizes;
        self.groups > 1 && matches!(outputs / self.groups, each @ (2 | 4 | 8) if inputs <= each)
    }

    pub(crate) fn version(&self) -> u32 {
        match self.method {
            Method::BF16 | Method::Grouped => 6,
            Method::Winograd2 | Method::Winograd4 if self.groups > 1 => 6,
            _ => 2,
        }
    }

    /// The f32 values in its packed form. Their order is each runtime's own, so they are never stored.
    pub fn packed_len(&self) -> usize {
        let ([outputs, inputs, down, across], groups) = (self.sizes, self.groups.max(1));
        let padded = |count: usize| count.div_ceil(PACKED_CHANNELS).saturating_mul(PACKED_CHANNELS);
        let factors = match self.method {
            Method::Direct => [groups, padded(outputs / groups), inputs, down, across],
            Method::BF16 => [groups, padded(outputs / groups), inputs / 2, down, across],
            Method::Depthwise => [1, padded(outputs), 1, down, across],
            Method::Grouped => [1, padded(outputs), inputs, down, across],
            Method::Winograd2 => [groups, padded(outputs / groups), inputs, 4, 4],
            Method::Winograd4 => [groups, padded(outputs / groups), inputs, 6, 6],
        };
        factors.into_iter().fold(1, usize::saturating_mul)
    }
}

/// Takes the filter, and an f32 factor for each output if it is `scaled`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct PackCall {
    pub filter: Filter,
    pub float: Float,
    /// Along each of the filter's sizes.
    pub strides: [usize; 4],
    pub scaled: bool,
}

/// The shapes of a convolution.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ConvLayout {
    /// The batch size.
    pub images: usize,
    /// Down and across.
    pub slides: [Slide; 2],
    /// Its taps are those of the slides.
    pub filter: Filter,
    /// The input's, along the images, down, across and along the channels. Only [`Method::Direct`]
    /// takes any but the dense ones.
    pub strides: [usize; 4],
}

impl ConvLayout {
    /// The images, their height and width, and the channels.
    pub fn input_sizes(&self) -> [usize; 4] {
        let channels = self.filter.sizes[1].saturating_mul(self.filter.groups);
        [self.images, self.slides[0].inputs, self.slides[1].inputs, channels]
    }

    /// As [`ConvLayout::input_sizes`].
    pub fn output_sizes(&self) -> [usize; 4] {
        [self.images, self.slides[0].outputs, self.slides[1].outputs, self.filter.sizes[0]]
    }

    /// Whether the input lies in the order of its sizes, with no gaps.
    pub fn is_dense(&self) -> bool {
        let sizes = self.input_sizes();
        let dense = |axis: usize| sizes[axis + 1..].iter().copied().fold(1, usize::saturating_mul);
        (0..4).all(|axis| sizes[axis] == 1 || self.strides[axis] == dense(axis))
    }

    /// Whether it reads the result of `earlier` just as that was written.
    pub fn follows(&self, earlier: &ConvLayout) -> bool {
        self.input_sizes() == earlier.output_sizes() && self.is_dense()
    }

    /// Whether it can be computed for some rows of its result at a time.
    pub fn runs_in_strips(&self) -> bool {
        !matches!(self.filter.method, Method::Winograd2 | Method::Winograd4)
            && self.slides[0].spread == 1
    }
}

/// Where an array of the result's size is added.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Residual {
    BeforeActivation,
    AfterActivation,
}

/// Takes the input, the packed filter, then the bias and the residual if it has them. All are f32.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct ConvCall {
    pub layout: ConvLayout,
    pub bias: bool,
    pub residual: Option<Residual>,
    pub activation: Option<Activation>,
}

/// Since version 6. A convolution as a product, whose dense input or whose result is not stored in f32.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct LinkedCall {
    pub input: LinkedInput,
    pub conv: ConvCall,
    /// Whether it stores each two channels as bf16, in the place of one f32. It then has no residual.
    pub narrows: bool,
}

/// What a [`LinkedCall`] takes before its packed filter.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum LinkedInput {
    /// The input in f32.
    Wide,
    /// What a call that narrows stored. The method is [`Method::BF16`].
    Narrow,
    /// The operands of a map that [makes](MapCall::makes_rows) the input's pixels.
    Mapped(MapCall),
}

/// What pooling makes of a window. Padding counts as minus infinity, or as zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Pooling {
    Max,
    Sum,
}

/// Pooling of dense f32 `[images, height, width, channels]`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct PoolLayout {
    pub images: usize,
    pub slides: [Slide; 2],
    pub channels: usize,
    pub pooling: Pooling,
}
