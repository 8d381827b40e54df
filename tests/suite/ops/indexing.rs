use zmlc::{
    ops::Indexing,
    prelude::{DType::*, *},
};

use super::*;

fn wrapped(index: f64, size: usize) -> isize {
    if index < 0.0 { index as isize + size as isize } else { index as isize }
}

fn clamped(index: f64, size: usize, len: usize) -> usize {
    wrapped(index, size).clamp(0, (size - len) as isize) as usize
}

fn inside(index: f64, size: usize, len: usize) -> Option<usize> {
    usize::try_from(wrapped(index, size)).ok().filter(|at| at + len <= size)
}

#[test]
fn take_and_put_along_one_axis() {
    seeded(30, |g| {
        let (dtype, index_dtype, rank) =
            (g.pick(&[F32, I32, BF16]), g.pick(&[I32, I8, U8, I64, U64]), 1 + g.below(3));
        let ((axis, spelled), mut dims) = (g.axis(rank), g.dims(rank));
        dims[axis] = dims[axis].max(1);
        let (size, index_rank) = (dims[axis], g.below(3));
        let (index_dims, count) = (g.dims(index_rank), g.below(4));
        let (x, plain, along) = (
            g.values(dtype, &dims),
            g.finite(index_dtype, &index_dims),
            g.finite(index_dtype, &with(&dims, axis, count)),
        );
        let taken_dims = [&dims[..axis], &index_dims, &dims[axis + 1..]].concat();
        let (updates, along_updates) = (g.finite(dtype, &taken_dims), g.finite(dtype, &along.dims));

        // For a position of the result: the index there, and the position in `x` with 0 along the axis.
        let split = |i: &[usize]| {
            (
                plain.at(&i[axis..axis + index_rank]),
                [&i[..axis], &[0], &i[axis + index_rank..]].concat(),
            )
        };
        let split_along = |i: &[usize]| (along.at(i), i.to_vec());
        type Split<'a> = &'a dyn Fn(&[usize]) -> (f64, Vec<usize>);
        let read = |dims: &[usize], split: Split<'_>| {
            Nd::new(dtype, dims, |i| x.at(&with(&split(i).1, axis, clamped(split(i).0, size, 1))))
        };
        let write = |updates: &Nd, split: Split<'_>, combine: fn(f64, f64) -> f64| {
            let mut result = x.clone();
            for i in indices(&updates.dims) {
                if let Some(at) =
                    inside(split(&i).0, size, 1).map(|at| x.offset(&with(&split(&i).1, axis, at)))
                {
                    result.data[at] = combine(result.data[at], updates.at(&i));
                }
            }
            result
        };
        check([&x, &plain, &along, &updates, &along_updates], |[t, plain, each, new, each_new]| {
            let plain = plain.unnamed();
            vec![
                (t.take(spelled, plain), read(&taken_dims, &split)),
                (t.take_along(spelled, each), read(&along.dims, &split_along)),
                (t.take(spelled, each.rename(axis, "k")), read(&along.dims, &split_along)),
                (t.put(spelled, plain, 9), write(&updates, &split, |_, _| 9.0)),
                (
                    t.put_with(spelled, plain, new.unnamed(), |a, b| a + b),
                    write(&updates, &split, |a, b| a + b),
                ),
                (t.put_along(spelled, each, 9), write(&along_updates, &split_along, |_, _| 9.0)),
                (
                    t.put_along_with(spelled, each, each_new, |a, b| a.maximum(b)),
                    write(&along_updates, &split_along, nan_max),
                ),
            ]
        });
    });
}

#[test]
fn gather_and_scatter_with_windows_and_batches() {
    seeded(16, |g| {
        // x is [a, b, c, d]: a is indexed, b is a batch axis, c is kept whole and d has a window.
        let dims = [1 + g.below(5), g.below(3), g.below(3), 1 + g.below(5)];
        let (count, len) = (g.below(4), g.below(dims[3] + 1));
        let slices = [count, dims[1], dims[2], len];
        let (x, at, updates) =
            (g.values(F32, &dims), g.finite(I32, &[count, dims[1], 2]), g.finite(F32, &slices));
        let coordinates = |i: &[usize]| (at.at(&[i[0], i[1], 0]), at.at(&[i[0], i[1], 1]));
        let gathered = Nd::new(F32, &slices, |i| {
            x.at(&[
                clamped(coordinates(i).1, dims[0], 1),
                i[1],
                i[2],
                clamped(coordinates(i).0, dims[3], len) + i[3],
            ])
        });
        let mut scattered = x.clone();
        for i in indices(&slices) {
            if let (Some(d), Some(a)) =
                (inside(coordinates(&i).0, dims[3], len), inside(coordinates(&i).1, dims[0], 1))
            {
                scattered.data[x.offset(&[a, i[1], i[2], d + i[3]])] += updates.at(&i);
            }
        }
        let indexing = Indexing::new().window(g.spell(3, 4), len).index(g.spell(0, 4));
        check([&x, &at, &updates], |[t, at, new]| {
            vec![
                (t.gather(at.named(["n", "b", "_"]), &indexing), gathered),
                (
                    t.scatter(at.unnamed(), new.unnamed(), &indexing.batch("b", 1), |a, b| a + b),
                    scattered,
                ),
            ]
        });
    });
}

/// With XLA's defaults, the pinned plugin folds this kind of gather to wrong values.
#[test]
fn gathers_of_constants_are_right() {
    seeded(6, |g| {
        let (x, at) =
            (g.finite(F32, &[6, 6, 6]), g.finite(U8, &[2, 3]).map(I32, |value| value % 6.0));
        let axis = g.below(3);
        check([], |[]| {
            let (table, indices) = (Tensor::constant(&x.array()), Tensor::constant(&at.array()));
            let dims = [&x.dims[..axis], &[2, 3], &x.dims[axis + 1..]].concat();
            let taken = Nd::new(F32, &dims, |i| {
                x.at(&[&i[..axis], &[at.at(&i[axis..axis + 2]) as usize], &i[axis + 2..]].concat())
            });
            let row = Nd::new(F32, &[3, 6, 6], |i| x.at(&[i[1], at.at(&[0, i[0]]) as usize, i[2]]));
            vec![
                (table.take(axis, indices), taken),
                (table.gather(indices.at(0, 0).unsqueeze(-1), &Indexing::new().index(1)), row),
            ]
        });
    });
}
