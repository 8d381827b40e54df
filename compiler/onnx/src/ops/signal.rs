//! Fourier transforms, their windows, and mel filters.

use std::f64::consts::TAU;
use zmlc_compiler::ops::rules;

use zmlc_compiler::Tensor;
use zmlc_runtime::DType;

use super::{
    Operator, one,
    sizes::{dims, positions, single, sizes, table, volume, wide},
};
use crate::{
    call::{Call, axis},
    fault::{Result, ensure, refuse},
};

pub(super) const OPERATORS: &[Operator] = &[
    one("BlackmanWindow", "output_datatype periodic", |n| window(n, [0.42, 0.5, 0.08])),
    one("DFT", "axis inverse onesided", transform),
    one("HammingWindow", "alpha beta output_datatype periodic", |n| {
        let (alpha, beta) =
            if n.version() < 29 { (25.0 / 46.0, 21.0 / 46.0) } else { (0.54, 0.46) };
        window(n, [n.or("alpha", alpha)?, n.or("beta", beta)?, 0.0])
    }),
    one("HannWindow", "output_datatype periodic", |n| window(n, [0.5, 0.5, 0.0])),
    one("MelWeightMatrix", "output_datatype", mel_weights),
    one("STFT", "onesided", short_time),
];

fn window(n: &Call<'_, '_>, [a, b, c]: [f64; 3]) -> Result<Tensor> {
    let size: usize = n.need(0)?;
    let step = TAU / if n.or("periodic", true)? { size } else { size.max(2) - 1 } as f64;
    let values = table(size, DType::F64, |at| {
        a - b * (step * at as f64).cos() + c * (2.0 * step * at as f64).cos()
    })?;
    Ok(values.convert(n.or("output_datatype", DType::F32)?))
}

/// From a last axis of a real part and perhaps an imaginary one.
fn joined(x: Tensor) -> Result<Tensor> {
    match (wide(x), x.dim(-1)) {
        (x, 1) => Ok(x.squeeze(-1)),
        (x, 2) => Ok(Tensor::complex(x.at(-1, 0), x.at(-1, 1))),
        _ => refuse!("the last axis of {x} must be 1 or 2"),
    }
}

fn parted(x: Tensor, dtype: DType) -> Tensor {
    Tensor::stack([x.real(), x.imag()], -1, "_").convert(dtype)
}

fn forward(signal: Tensor, axis: usize, is_one_sided: bool) -> Tensor {
    match (is_one_sided, signal.dtype().is_complex()) {
        (true, false) => signal.rfft(axis),
        (true, true) => signal.fft(axis).slice(axis, ..signal.dim(axis) / 2 + 1),
        (false, _) => signal.fft(axis),
    }
}

fn transform(n: &Call<'_, '_>) -> Result<Tensor> {
    let (x, is_inverse, is_one_sided) = (n.input(0)?, n.flag("inverse")?, n.flag("onesided")?);
    let (signal, axis) =
        (joined(x)?, axis(n.or(("axis", 2), if n.version() < 20 { 1 } else { -2 })?, x.rank())?);
    let size = x.dim(axis);
    let cut = |length: usize| signal.pad(axis, 0, length as isize - size as isize, 0);
    if is_inverse && is_one_sided {
        let length = n.positive(1, Some(2 * size.saturating_sub(1)))?;
        return Ok(cut(length / 2 + 1).irfft(axis, length).unsqueeze(-1).convert(x.dtype()));
    }
    let signal = cut(n.positive(1, Some(size))?);
    Ok(parted(
        if is_inverse { signal.ifft(axis) } else { forward(signal, axis, is_one_sided) },
        x.dtype(),
    ))
}

fn short_time(n: &Call<'_, '_>) -> Result<Tensor> {
    let (x, step, window) = (n.input(0)?, n.positive(1, None)?, n.optional(2)?);
    // PyTorch leaves out the last axis of a real signal.
    let signal = if x.rank() == 2 { wide(x) } else { joined(x)? };
    let [_, size] = dims(signal)?;
    let length = window.map_or_else(|| n.or(3, size), |window| Ok(volume(&sizes(window))))?;
    ensure!(length.most() > 0, "its frames are empty");
    rules::at_most(length, size, || format!("its frames of {length} are longer than {x}"));
    let starts = positions(((size - length) / step + 1).maximum(1), 0, 2, DType::I64) * step;
    let frames = signal.take(1, starts + Tensor::arange(length, DType::I64));
    let frames = window.map_or(frames, |window| frames * window.convert(frames.dtype()));
    Ok(parted(forward(frames, 2, n.or("onesided", true)?), x.dtype()))
}

/// Triangles whose corners lie on whole bins, evenly spaced in mels.
fn mel_weights(n: &Call<'_, '_>) -> Result<Tensor> {
    let (bands, length): (usize, usize) = (n.need(0)?, n.need(1)?);
    let [_, _, rate, lowest, highest] = n.first()?.map(|it| single(it).convert(DType::F64));
    let [lowest, highest] = [lowest, highest].map(|hertz| (hertz / 700).log1p());
    let mels = Tensor::arange(bands + 2, DType::F64) * ((highest - lowest) / (bands + 2)) + lowest;
    let corners = (700.0 * mels.expm1() * (length + 1) / rate).floor();
    let [left, peak, right] = [0, 1, 2].map(|first| corners.slice(0, first..first + bands));
    let bin = positions(length / 2 + 1, 0, 2, DType::F64);
    let slope = bin.lt(peak).select((bin - left) / (peak - left), (right - bin) / (right - peak));
    let weights = bin.eq(peak).select(1, (bin.gt(left) & bin.lt(right)).select(slope, 0));
    Ok(weights.convert(n.or("output_datatype", DType::F32)?))
}
