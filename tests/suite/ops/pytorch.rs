//! The conventions that are PyTorch's, against PyTorch itself. `tests/fixtures/torch/generate.py` has its side.

use zmlc::{
    ops::{Convolution, Interpolation, PadMode, Window},
    prelude::*,
};

use super::{Nd, check};
use crate::support::repository;

#[test]
fn ops_follow_pytorchs_conventions() {
    let file = Weights::open(repository("tests/fixtures/torch/conventions.safetensors")).unwrap();
    let read = |name: &str| {
        let array = file.read(name).unwrap();
        Nd {
            dtype: DType::F32,
            dims: array.shape().sizes().collect(),
            data: array.scalars().map(|value| value.to_f64()).collect(),
        }
    };
    check(["x", "kernel", "scale", "shift"].map(read).each_ref(), |[x, kernel, scale, shift]| {
        let (x, image) = (x.unnamed(), [2, 3]);
        let conv = |options: Convolution<'static>| {
            nn::Conv::new(kernel, Some(shift)).with(options.groups(2).pad([1, 2])).forward(x)
        };
        let resize = |mode| x.resize([(2, 8), (3, 3)], mode);
        let [normed, mean, variance] = x.batch_norm_training(1, scale.unnamed(), shift, 1e-5);
        let gradients = x.batch_norm_grad(1, [scale, mean, variance], x.sin(), 1e-5);
        let results = [
            ("conv", conv(Convolution::new().stride([2, 1]).dilation([1, 3]))),
            ("conv_same", x.conv(kernel, &Convolution::new().groups(2).pad_same())),
            (
                "conv_transposed",
                conv(Convolution::new().stride([2, 3]).dilation([1, 2]).transposed([1, 0])),
            ),
            (
                "max_pool",
                x.max_pool(image, [Window::new(2).pad(1, 1).ceil(), Window::new(2).ceil()]),
            ),
            (
                "avg_pool",
                x.avg_pool(
                    image,
                    [Window::new(2).ceil(), Window::new(3).stride(4).pad(1, 1).ceil()],
                ),
            ),
            ("avg_pool_real", x.avg_pool(image, Window::new(3).stride(2).pad(1, 1).exclude_pad())),
            ("adaptive", x.adaptive_avg_pool([(2, 3), (3, 9)])),
            ("nearest", resize(Interpolation::Nearest)),
            ("bilinear_false", resize(Interpolation::Bilinear { align_corners: false })),
            ("bilinear_true", resize(Interpolation::Bilinear { align_corners: true })),
            ("bicubic_false", resize(Interpolation::Bicubic { align_corners: false })),
            ("bicubic_true", resize(Interpolation::Bicubic { align_corners: true })),
            ("reflect", x.pad_with(-1, 3, 2, PadMode::Reflect)),
            ("group_norm", nn::GroupNorm::new(scale, Some(shift)).forward(x, 2, 1, image)),
            (
                "attention",
                nn::Attention::new().causal().forward(x, x.slice(1, ..2), x.slice(1, 2..)),
            ),
            ("batch_norm", normed),
            ("grad0", gradients[0]),
            ("grad1", gradients[1]),
            ("grad2", gradients[2]),
        ];
        results.into_iter().map(|(name, tensor)| (tensor, read(name))).collect()
    });
}
