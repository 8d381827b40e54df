//! Discrete Fourier transforms over one to three axes. The inverse ones divide by the count, as NumPy's do.

use zmlc_runtime::{Axis, DType};

use super::{
    Axes, Indexing,
    axes::{resized, spliced},
};
use crate::{
    Tensor,
    error::{Fault, ensure, refuse},
    ir::others,
    ir::{Fft, Op},
    trace::{node::emit, site::op},
};

impl Tensor {
    /// `len` is the size of the last transformed axis in the real signal, if that differs from the input's.
    fn transform(self, kind: Fft, axes: &Axes<'_>, len: Option<usize>) -> Result<Tensor, Fault> {
        let complex = match self.dtype().real() {
            DType::F32 => DType::Complex64,
            DType::F64 => DType::Complex128,
            other => refuse!("it takes f32, f64 or complex numbers, not {other}"),
        };
        ensure!(
            kind != Fft::RealForward || !self.dtype().is_complex(),
            "it takes real numbers\nuse `fft` for complex ones"
        );
        let axes = axes.resolve(self.shape)?;
        ensure!((1..=3).contains(&axes.len()), "it transforms one to three axes");
        let mut lengths: Vec<usize> = axes.iter().map(|&axis| self.dim(axis)).collect();
        let (last, given) = (self.rank() - 1, lengths[axes.len() - 1]);
        if let Some(len) = len {
            ensure!(
                len / 2 + 1 == given,
                "a signal of {len} has {} frequencies, not {given}",
                len / 2 + 1
            );
            lengths[axes.len() - 1] = len;
        }
        ensure!(!lengths.contains(&0), "it cannot transform an empty axis");

        let order = [others(self.shape, &axes), axes].concat();
        let input =
            if kind == Fft::RealForward { self } else { self.convert(complex) }.permuted(&order)?;
        let shape = match len {
            Some(len) => resized(input.shape, last, len).with_dtype(complex.real()),
            None => resized(
                input.shape,
                last,
                if kind == Fft::RealForward { given / 2 + 1 } else { given },
            )
            .with_dtype(complex),
        };
        if shape.is_empty() {
            return Tensor::splat(shape, 0)?.unpermuted(&order);
        }
        emit(Op::Fft { kind, lengths }, &[input]).result(shape)?.unpermuted(&order)
    }

    /// The Fourier transform, which is complex.
    #[doc = example!(Tensor::new([0.0, 1.0, 0.0, 0.0]).fft(0) => "[1+0i, 0-1i, -1+0i, 0+1i]")]
    #[track_caller]
    pub fn fft<'a>(self, axes: impl Into<Axes<'a>>) -> Tensor {
        op("fft", &[self], || self.transform(Fft::Forward, &axes.into(), None))
    }

    /// The inverse of [`fft`](Tensor::fft).
    #[doc = example!(Tensor::new([1.0, 2.0]).fft(0).ifft(0).real() => "[1, 2]")]
    #[track_caller]
    pub fn ifft<'a>(self, axes: impl Into<Axes<'a>>) -> Tensor {
        op("ifft", &[self], || self.transform(Fft::Inverse, &axes.into(), None))
    }

    /// The transform of real numbers, with only the first `n / 2 + 1` frequencies of the last given axis.
    #[doc = example!(Tensor::new([0.0, 1.0, 0.0, 0.0]).rfft(0) => "[1+0i, 0-1i, -1+0i]")]
    #[track_caller]
    pub fn rfft<'a>(self, axes: impl Into<Axes<'a>>) -> Tensor {
        op("rfft", &[self], || self.transform(Fft::RealForward, &axes.into(), None))
    }

    /// The short-time transform: that of each frame of the `window`'s length, times the window, with `hop` samples
    /// from one frame to the next. The axis becomes two without names, the frames and the frequencies.
    ///
    /// A real signal has the frequencies of [`rfft`](Tensor::rfft). Nothing is padded: PyTorch's `center` is
    /// [`pad_with`](Tensor::pad_with) of half a frame on each side, reflected.
    #[doc = example!(Tensor::new([1.0, 2.0, 3.0, 5.0]).stft(0, Tensor::new([1.0, 1.0]), 2).real() => "[[3, -1], [8, -2]]")]
    #[track_caller]
    pub fn stft<'a>(self, axis: impl Into<Axis<'a>>, window: Tensor, hop: usize) -> Tensor {
        op("stft", &[self, window], || {
            let axis = self.shape.axis(axis)?;
            ensure!(
                window.rank() == 1 && hop > 0,
                "it takes a window with one axis, and a hop of at least 1"
            );
            let (size, len) = (self.dim(axis), window.dim(0));
            ensure!((1..=size).contains(&len), "a signal of {size} has no frame of {len}");
            let starts = Tensor::arange((size - len) / hop + 1, DType::I64) * hop.min(size);
            let signal = self.unnamed().move_axis(axis, -1);
            let frames = signal.gather(starts.unsqueeze(-1), &Indexing::new().window(-1, len));
            let frames = frames.move_axis(0, -2) * window.unnamed().convert(self.dtype());
            let spectra = if self.dtype().is_complex() { frames.fft(-1) } else { frames.rfft(-1) };
            let dims =
                spliced(self.shape, axis..axis + 1, [-2, -1].map(|at| spectra.dim(at).into()));
            Ok(spectra.move_axis(-1, axis).move_axis(-1, axis).reshape(dims.dims()))
        })
    }

    /// The inverse of [`rfft`](Tensor::rfft), for a signal whose last given axis was `len`.
    #[doc = example!(Tensor::new([1.0, 2.0, 3.0]).rfft(0).irfft(0, 3) => "[1, 2, 3]")]
    #[track_caller]
    pub fn irfft<'a>(self, axes: impl Into<Axes<'a>>, len: usize) -> Tensor {
        op("irfft", &[self], || self.transform(Fft::RealInverse, &axes.into(), Some(len)))
    }
}
