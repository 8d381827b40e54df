//! Copying a box of elements between a whole array and the corner of another.

use zmlc_shape::AlignedBytes;

use crate::{Array, Result, Shape};

/// For each axis, where the box starts in the whole array, and its extent.
pub type Window = [(usize, usize)];

/// An array of `shape` with the window of `whole` in its first corner, and zeros elsewhere.
pub fn extract(whole: &Array, window: &Window, shape: Shape) -> Result<Array> {
    extract_from(whole.bytes(), whole.shape(), window, shape)
}

/// Likewise from the bytes of an array.
pub(crate) fn extract_from(
    from: &[u8],
    whole: &Shape,
    window: &Window,
    shape: Shape,
) -> Result<Array> {
    let mut part = AlignedBytes::zeroed(shape.byte_size())?;
    for_each_run(whole, &shape, window, |in_whole, in_part, len| {
        part[in_part..][..len].copy_from_slice(&from[in_whole..][..len]);
    });
    Ok(Array::from_bytes(shape, part)?)
}

/// `padded`, as [`extract`] made it, with the window's last position along each axis repeated in the place of the zeros.
pub(crate) fn extend_edges(padded: &Array, window: &Window) -> Result<Array> {
    let (shape, mut bytes) = (padded.shape(), AlignedBytes::copy_of(padded.bytes())?);
    let mut len = shape.dtype().size();
    for (&(_, extent), size) in window.iter().zip(shape.sizes()).rev() {
        if (1..size).contains(&extent) && len > 0 {
            for line in bytes.chunks_exact_mut(len * size) {
                (extent..size).for_each(|at| line.copy_within((at - 1) * len..at * len, at * len));
            }
        }
        len *= size;
    }
    Ok(Array::from_bytes(shape.clone(), bytes)?)
}

/// Fills the window of `whole`, which holds an array of `shape`, from the first corner of `part`.
pub fn insert(whole: &mut [u8], shape: &Shape, window: &Window, part: &Array) {
    for_each_run(shape, part.shape(), window, |in_whole, in_part, len| {
        whole[in_whole..][..len].copy_from_slice(&part.bytes()[in_part..][..len]);
    });
}

/// Gives the offsets in both arrays, and the length, of each run of bytes that is contiguous in both.
fn for_each_run(
    whole: &Shape,
    part: &Shape,
    window: &Window,
    mut copy: impl FnMut(usize, usize, usize),
) {
    if window.iter().any(|&(_, extent)| extent == 0) {
        return;
    }
    let width = whole.dtype().size();
    let (mut len, mut in_whole, mut in_part) = (width, 0, 0);
    let (mut whole_stride, mut part_stride) = (width, width);
    // The extent and the two strides of each axis outside a run, innermost first.
    let mut outer: Vec<(usize, usize, usize)> = Vec::new();
    let axes = window.iter().zip(whole.sizes().zip(part.sizes()));
    for (&(start, extent), (whole_size, part_size)) in axes.rev() {
        match len == whole_stride && len == part_stride {
            true => len *= extent,
            false => outer.push((extent, whole_stride, part_stride)),
        }
        in_whole += start * whole_stride;
        (whole_stride, part_stride) = (whole_stride * whole_size, part_stride * part_size);
    }
    let mut index = vec![0; outer.len()];
    'runs: loop {
        copy(in_whole, in_part, len);
        for (at, &(extent, whole_stride, part_stride)) in index.iter_mut().zip(&outer) {
            if *at + 1 < extent {
                (*at, in_whole, in_part) =
                    (*at + 1, in_whole + whole_stride, in_part + part_stride);
                continue 'runs;
            }
            (in_whole, in_part) = (in_whole - *at * whole_stride, in_part - *at * part_stride);
            *at = 0;
        }
        return;
    }
}

#[test]
fn any_window_is_copied_both_ways() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let sizes: Vec<usize> = (0..random.usize(..5)).map(|_| random.usize(..4)).collect();
        let mut span = |&size: &usize| {
            let start = random.usize(..=size) / 2;
            (start, (size - start).saturating_sub(random.usize(..3) / 2))
        };
        let window: Vec<(usize, usize)> = sizes.iter().map(&mut span).collect();
        let padded = window.iter().map(|&(_, extent)| extent + random.usize(..2));
        let (shape, padded) =
            (Shape::new(crate::DType::U16, sizes), Shape::new(crate::DType::U16, padded));
        let whole = Array::from_scalars(shape.clone(), 1..=shape.len()).unwrap();

        let (mut expected, mut kept) = (vec![0u16; padded.len()], vec![0u16; shape.len()]);
        for (flat, kept) in kept.iter_mut().enumerate() {
            let (mut rest, mut to, mut stride, mut inside) = (flat, 0, 1, true);
            for (axis, &(start, extent)) in window.iter().enumerate().rev() {
                let at = rest % shape.dims()[axis].size();
                inside &= (start..start + extent).contains(&at);
                to += at.saturating_sub(start) * stride;
                rest /= shape.dims()[axis].size();
                stride *= padded.dims()[axis].size();
            }
            if inside {
                (expected[to], *kept) = (flat as u16 + 1, flat as u16 + 1);
            }
        }
        let part = extract(&whole, &window, padded).unwrap();
        assert_eq!(part.to_vec::<u16>().unwrap(), expected, "{shape} {window:?}");
        let mut back = vec![0u16; shape.len()];
        insert(bytemuck::cast_slice_mut(&mut back), &shape, &window, &part);
        assert_eq!(back, kept, "{shape} {window:?}");
    }
}
