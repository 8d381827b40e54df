//! MobileNetV2. `driver/mobilenet.py` has its weights, and the same network in ONNX.

use zmlc::{
    nn::{BatchNorm, Conv, Linear},
    ops::Convolution,
    prelude::*,
};

/// The blocks that halve the image.
const STRIDED: [usize; 4] = [1, 3, 6, 13];

#[derive(Module)]
pub struct MobileNet {
    stem: ConvNorm,
    blocks: Vec<Block>,
    head: ConvNorm,
    classifier: Linear,
}

#[derive(Module)]
struct Block {
    expand: Option<ConvNorm>,
    depthwise: ConvNorm,
    project: ConvNorm,
}

#[derive(Module)]
struct ConvNorm {
    convolution: Conv,
    normalization: BatchNorm,
}

impl MobileNet {
    /// The logits of each `class`, for pixels whose last axes are `c`, `h` and `w`.
    pub fn forward(&self, pixels: Tensor) -> Tensor {
        let mut x = self.stem.forward(pixels, 2, 1).relu6();
        for (i, block) in self.blocks.iter().enumerate() {
            x = block.forward(x, if STRIDED.contains(&i) { 2 } else { 1 });
        }
        let features = self.head.forward(x, 1, 1).relu6().mean(["h", "w"]);
        self.classifier.forward(features).rename("c", "class")
    }
}

impl Block {
    fn forward(&self, x: Tensor, stride: usize) -> Tensor {
        let wide = self.expand.as_ref().map_or(x, |expand| expand.forward(x, 1, 1).relu6());
        let wide = self.depthwise.forward(wide, stride, wide.dim("c")).relu6();
        let y = self.project.forward(wide, 1, 1);
        if stride == 1 && y.dim("c") == x.dim("c") { y + x } else { y }
    }
}

impl ConvNorm {
    fn forward(&self, x: Tensor, stride: usize, groups: usize) -> Tensor {
        let pad = self.convolution.weight.dim(-1) / 2;
        let options = Convolution::new().stride(stride).pad(pad).groups(groups);
        self.normalization.forward(self.convolution.clone().with(options).forward(x), "c")
    }
}
