use zmlc::{
    ops::{Convolution, Interpolation, Window},
    prelude::{DType::*, *},
};

use super::*;

#[test]
fn windows_and_pooling() {
    seeded(24, |g| {
        let x = g.some_values(&[F32, F32, F64, BF16]);
        let ((axis, spelled), dtype) = (g.axis(x.dims.len()), x.dtype);
        let (size, stride, dilation, spread) =
            (1 + g.below(3), 1 + g.below(3), 1 + g.below(2), g.pick(&[1, 1, 2]));
        let (before, after, len) = (g.below(size), g.below(3), x.dims[axis]);
        let window = Window::new(size)
            .stride(stride)
            .dilation(dilation)
            .pad(before, after)
            .input_dilation(spread);
        let span = before + (len * spread).saturating_sub(spread - 1) + after;
        let count =
            (0..span).step_by(stride).filter(|start| start + (size - 1) * dilation < span).count();
        let pooled = |f: &dyn Fn(Vec<f64>) -> f64| {
            let real = |v: &[f64], at: usize| {
                at.checked_sub(before)
                    .filter(|at| at % spread == 0)
                    .and_then(|at| v.get(at / spread).copied())
            };
            x.relined(dtype, axis, count, |v| {
                (0..count)
                    .map(|i| {
                        f((0..size)
                            .filter_map(|tap| real(&v, i * stride + tap * dilation))
                            .collect())
                    })
                    .collect()
            })
        };
        check([&x], |[t]| {
            let sums =
                Tensor::reduce_window(t, Tensor::scalar(0, dtype), spelled, window, |a, b| a + b);
            let mut results = vec![(sums, pooled(&|v| v.iter().sum()))];
            if count > 0 && spread == 1 {
                results.extend([
                    (
                        t.max_pool(spelled, window),
                        pooled(&|v| v.into_iter().fold(f64::NEG_INFINITY, nan_max)),
                    ),
                    (t.avg_pool(spelled, window), pooled(&|v| v.iter().sum::<f64>() / size as f64)),
                    (
                        t.avg_pool(spelled, window.exclude_pad()),
                        pooled(&|v| v.iter().sum::<f64>() / v.len() as f64),
                    ),
                ]);
            }
            results
        });
    });
}

#[test]
fn convolutions() {
    seeded(40, |g| {
        let (dtype, spatial, groups, transposed) =
            (g.pick(&[F32, F32, F64, I32]), 1 + g.below(2), 1 + g.below(2), g.0.bool());
        let (batch, inputs, outputs) = (g.pick(&[0, 1, 2, 2]), 1 + g.below(2), 1 + g.below(3));
        let mut each = |least: usize, choices: usize| [(); 2].map(|()| least + g.below(choices));
        let (taps, stride, dilation, pad, sizes) =
            (each(1, 3), each(1, 3), each(1, 2), each(0, 2), each(5, 3));
        let extra = stride.map(|stride| g.below(stride));
        let out_size = |i: usize| match transposed {
            true => {
                (sizes[i] - 1) * stride[i] + dilation[i] * (taps[i] - 1) + 1 + extra[i] - 2 * pad[i]
            }
            false => (sizes[i] + 2 * pad[i] - dilation[i] * (taps[i] - 1) - 1) / stride[i] + 1,
        };
        let x = g.finite(dtype, &[&[batch, groups * inputs], &sizes[..spatial]].concat());
        let channels =
            if transposed { [groups * inputs, outputs] } else { [groups * outputs, inputs] };
        let kernel = g.finite(dtype, &[&channels, &taps[..spatial]].concat());
        let out_dims: Vec<usize> =
            [batch, groups * outputs].into_iter().chain((0..spatial).map(out_size)).collect();
        let expected = Nd::new(dtype, &out_dims, |o| {
            let (group, mut sum) = (o[1] / outputs, 0.0);
            for (input, tap) in (0..inputs).flat_map(|input| {
                indices(&taps[..spatial]).into_iter().map(move |tap| (input, tap))
            }) {
                let source = |i: usize| match transposed {
                    true => (o[2 + i] + pad[i])
                        .checked_sub(tap[i] * dilation[i])
                        .filter(|at| at % stride[i] == 0)
                        .map(|at| at / stride[i]),
                    false => (o[2 + i] * stride[i] + tap[i] * dilation[i]).checked_sub(pad[i]),
                };
                if let Some(at) = (0..spatial)
                    .map(|i| source(i).filter(|&at| at < sizes[i]))
                    .collect::<Option<Vec<_>>>()
                {
                    let channels = if transposed {
                        [group * inputs + input, o[1] % outputs]
                    } else {
                        [o[1], input]
                    };
                    sum += x.at(&[&[o[0], group * inputs + input], &at[..]].concat())
                        * kernel.at(&[&channels, &tap[..]].concat());
                }
            }
            sum
        });
        let per_axis = |values: [usize; 2]| {
            if spatial == 1 { zmlc::ops::PerAxis::from(values[0]) } else { values.into() }
        };
        let mut options = Convolution::new()
            .stride(per_axis(stride))
            .dilation(per_axis(dilation))
            .pad(per_axis(pad))
            .groups(groups);
        if transposed {
            options = options.transposed(per_axis(extra));
        }
        check([&x, &kernel], |[t, kernel]| {
            // Its names would choose the input's channels.
            let kernel = kernel.unnamed();
            let channels_last = t
                .move_axis("b", -1)
                .conv(kernel, &options.clone().axes("b", &NAMES[2..2 + spatial]));
            vec![
                (t.conv(kernel, &options), expected.clone()),
                (channels_last.move_axis("b", 1), expected),
            ]
        });
    });
}

#[test]
fn resizing() {
    seeded(12, |g| {
        let (rank, count, align_corners) = (1 + g.below(3), g.below(12), g.0.bool());
        let (dims, (axis, spelled)) = (g.nonempty_dims(rank), g.axis(rank));
        let (x, size) = (g.finite(F32, &dims), dims[axis] as f64);
        let centre = |i: usize| match align_corners {
            true if count == 1 => 0.0,
            true => i as f64 * (size - 1.0) / (count - 1) as f64,
            false => (i as f64 + 0.5) * size / count as f64 - 0.5,
        };
        let filtered = |kernel: fn(f64) -> f64| {
            let sample = |v: &[f64], i| {
                (-3..15)
                    .map(|at| {
                        v[at.clamp(0, v.len() as i32 - 1) as usize]
                            * kernel((centre(i) - f64::from(at)).abs())
                    })
                    .sum()
            };
            x.relined(F32, axis, count, |v| (0..count).map(|i| sample(&v, i)).collect())
        };
        let cubic = |d: f64| match d {
            ..=1.0 => 1.25 * d.powi(3) - 2.25 * d * d + 1.0,
            ..=2.0 => -0.75 * d.powi(3) + 3.75 * d * d - 6.0 * d + 3.0,
            _ => 0.0,
        };
        check([&x], |[t]| {
            vec![
                (
                    t.resize([(spelled, count)], Interpolation::Nearest),
                    x.relined(F32, axis, count, |v| {
                        (0..count).map(|i| v[i * v.len() / count]).collect()
                    }),
                ),
                (
                    t.resize([(spelled, count)], Interpolation::Bilinear { align_corners }),
                    filtered(|d| (1.0 - d).max(0.0)),
                ),
                (
                    t.resize([(spelled, count)], Interpolation::Bicubic { align_corners }),
                    filtered(cubic),
                ),
            ]
        });
    });
}
