//! Walking a dense array and a strided one together.

/// One axis of both.
#[derive(Clone, Copy)]
pub(crate) struct Axis {
    pub size: usize,
    /// The elements between neighbours in the dense array.
    pub dense: usize,
    /// Likewise in the other.
    pub stride: isize,
}

/// The fewest axes that make the same walk: the innermost, and the others from the inside out.
pub(crate) fn merged(sizes: &[usize], strides: &[i64]) -> (Axis, Vec<Axis>) {
    let (mut axes, mut dense) = (Vec::<Axis>::new(), 1);
    for (&size, &stride) in sizes.iter().zip(strides).rev().filter(|(size, _)| **size != 1) {
        let stride = stride as isize;
        match axes.last_mut() {
            Some(inner) if inner.stride.checked_mul(inner.size as isize) == Some(stride) => {
                inner.size *= size
            }
            _ => axes.push(Axis { size, dense, stride }),
        }
        dense *= size;
    }
    let inner =
        if axes.is_empty() { Axis { size: 1, dense: 1, stride: 1 } } else { axes.remove(0) };
    (inner, axes)
}

/// Calls `visit` with the place in the dense array and in the other of each index into `axes`.
pub(crate) fn walk(axes: &[Axis], start: usize, mut visit: impl FnMut(usize, usize)) {
    let (mut index, mut dense, mut strided) = (vec![0; axes.len()], 0, start);
    'next: loop {
        visit(dense, strided);
        for (axis, at) in axes.iter().zip(&mut index) {
            if *at + 1 < axis.size {
                *at += 1;
                (dense, strided) = (dense + axis.dense, strided.wrapping_add_signed(axis.stride));
                continue 'next;
            }
            dense -= *at * axis.dense;
            strided = strided.wrapping_add_signed(-(*at as isize) * axis.stride);
            *at = 0;
        }
        return;
    }
}
