//! Reshaping, reordering, joining and repeating.

use zmlc_compiler::Tensor;
use zmlc_compiler::ops::rules;
use zmlc_runtime::Shape;
use zmlc_runtime::Size;

use super::{
    Operator, one,
    sizes::{dims, shape_of, shared_out, sizes, volume},
};
use crate::{
    call::{Call, axes},
    fault::{Result, ensure, fault, refuse},
};

pub(super) const OPERATORS: &[Operator] = &[
    one("Concat", "axis", |n| {
        let mut parts = n.all()?;
        // PyTorch joins an empty vector to a tensor of any rank.
        if parts.iter().any(|part| part.rank() > 1) {
            parts.retain(|&part| sizes(part) != [0]);
        }
        let axis = n.axis(1, parts[0].rank())?;
        Ok(Tensor::concat(parts, axis))
    }),
    one("DepthToSpace", "blocksize mode", depth_to_space),
    one("Expand", "", expand),
    one("Flatten", "axis", |n| {
        let (x, axis) = (n.input(0)?, n.or("axis", 1i64)?);
        let at = if axis == x.rank() as i64 { x.rank() } else { n.axis(1, x.rank())? };
        Ok(x.reshape([volume(&sizes(x)[..at]), volume(&sizes(x)[at..])]))
    }),
    one("Reshape", "allowzero", reshape),
    one("SpaceToDepth", "blocksize mode", space_to_depth),
    one("Squeeze", "axes", |n| {
        let x = n.input(0)?;
        Ok(match n.get::<Vec<i64>>(("axes", 1))?.filter(|given| !given.is_empty()) {
            Some(given) => x.squeeze(axes(&given, x.rank())?),
            None => {
                // How many axes there are cannot vary.
                for size in sizes(x).into_iter().filter(|it| it.fixed().is_none()) {
                    rules::at_most(1, (size - 1).choose(1, -size + 1), || {
                        format!("it would drop the axis of size {size} too, since that is 1")
                    });
                }
                x.reshape(x.shape().extents().filter(|&size| size != 1))
            }
        })
    }),
    one("Tile", "", |n| {
        let (x, counts) = (n.input(0)?, n.need::<Vec<Size>>(1)?);
        ensure!(counts.len() == x.rank(), "it has {} counts for {x}", counts.len());
        let repeated = counts.into_iter().enumerate().filter(|&(_, count)| count != 1);
        Ok(repeated.fold(x, |x, (axis, count)| x.repeat(axis, rules::extent(count))))
    }),
    one("Transpose", "perm", |n| {
        let x = n.input(0)?;
        let order: Vec<i64> = n.or("perm", (0..x.rank() as i64).rev().collect())?;
        ensure!(order.len() == x.rank(), "`perm` has {} axes for {x}", order.len());
        Ok(x.transpose(order))
    }),
    one("Unsqueeze", "axes", |n| {
        let (x, given) = (n.input(0)?, n.need::<Vec<i64>>(("axes", 1))?);
        let rank = x.rank() + given.len();
        ensure!(rank <= Shape::MAX_RANK, "it would have {rank} axes");
        let (new, mut old) = (axes(&given, rank)?, x.shape().extents());
        Ok(x.reshape(
            (0..rank)
                .filter_map(|axis| if new.contains(&axis) { Some(1.into()) } else { old.next() }),
        ))
    }),
];

fn reshape(n: &Call<'_, '_>) -> Result<Tensor> {
    let (x, asked, keeps_zero) = (n.input(0)?, n.need::<Vec<Size>>(1)?, n.flag("allowzero")?);
    let (own, len) = (sizes(x), volume(&sizes(x)));
    let misfit = || {
        format!(
            "{x} cannot become [{}]",
            Vec::from_iter(asked.iter().map(Size::to_string)).join(", ")
        )
    };
    ensure!(
        asked.iter().filter(|it| it.fixed() == Some(-1)).count() <= 1,
        "only one size may be -1"
    );
    // With 1 for the one that is inferred.
    let stated = |(axis, &size): (usize, &Size)| {
        let copied = own.get(axis).copied().filter(|_| !keeps_zero);
        match size.fixed() {
            Some(0) if !keeps_zero => copied,
            Some(..=-2) => None,
            // Such a size is 0 only if the input is empty.
            None if size.least() >= 0 && size.most() <= len.most() => Some(size),
            _ => {
                rules::at_most(-1, size, misfit);
                let positive = if size.fixed().is_some() {
                    size
                } else {
                    if len == 0 {
                        rules::extent(size.maximum(1))
                    } else {
                        size.maximum(1).minimum(len.most())
                    }
                };
                rules::at_most(size, positive, misfit);
                Some(size.choose(positive, (size + 1).choose(copied.unwrap_or(0.into()), 1)))
            }
        }
    };
    let stated: Vec<Size> = asked
        .iter()
        .enumerate()
        .map(stated)
        .collect::<Option<_>>()
        .ok_or_else(|| fault!("{}", misfit()))?;
    let rest = volume(&stated);
    let least = asked.iter().fold(Size::from(0), |least, &it| least.minimum(it));
    rules::at_most(1, (least + 1).choose(1, rest), misfit);
    let wanted = Vec::from_iter(
        asked.iter().zip(stated).map(|(&asked, size)| (asked + 1).choose(size, len / rest)),
    );
    ensure!(
        [len, volume(&wanted)].iter().any(|it| it.fixed().is_none()) || len == volume(&wanted),
        "{}",
        misfit()
    );
    Ok(x.reshape(shape_of(x.dtype(), &wanted)?.dims()))
}

/// Both sides broadcast.
fn expand(n: &Call<'_, '_>) -> Result<Tensor> {
    let (x, mut wanted) = (n.input(0)?, n.need::<Vec<Size>>(1)?);
    wanted.splice(0..0, vec![1.into(); x.rank().saturating_sub(wanted.len())]);
    for (wanted, size) in
        wanted.iter_mut().rev().zip(x.shape().extents().rev()).filter(|it| it.1 != 1)
    {
        let (asked, problem) = (std::mem::replace(wanted, size), |asked: Size| {
            format!("a size of {size} in {x} cannot become {asked}")
        });
        match (asked.fixed(), size.fixed()) {
            _ if asked == 1 || asked == size => {}
            (Some(_), Some(_)) => refuse!("{}", problem(asked)),
            _ => {
                *wanted = rules::agreed(
                    size,
                    (asked - 1).choose(asked, asked.choose(size, asked)),
                    || problem(asked),
                )
            }
        }
    }
    Ok(x.broadcast_to(&shape_of(x.dtype(), &wanted)?))
}

/// The block's size, and whether a block's positions vary slower than the channels.
fn blocks(n: &Call<'_, '_>) -> Result<(usize, bool)> {
    Ok((n.positive("blocksize", None)?, n.choice("mode", &[("DCR", true), ("CRD", false)])?))
}

fn depth_to_space(n: &Call<'_, '_>) -> Result<Tensor> {
    let (x, (block, blocks_first)) = (n.input(0)?, blocks(n)?);
    let [batch, depth, height, width] = dims(x)?;
    let (channels, block) =
        (shared_out(depth, block * block, "positions of a block")?, Size::from(block));
    let spread = match blocks_first {
        true => {
            x.reshape([batch, block, block, channels, height, width]).transpose([0, 3, 4, 1, 5, 2])
        }
        false => {
            x.reshape([batch, channels, block, block, height, width]).transpose([0, 1, 4, 2, 5, 3])
        }
    };
    Ok(spread.reshape([batch, channels, height * block, width * block]))
}

fn space_to_depth(n: &Call<'_, '_>) -> Result<Tensor> {
    let (x, (block, blocks_first)) = (n.input(0)?, blocks(n)?);
    let [batch, channels, height, width] = dims(x)?;
    let (height, width) =
        (shared_out(height, block, "rows")?, shared_out(width, block, "columns")?);
    let block = Size::from(block);
    let order = if blocks_first { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    let gathered = x.reshape([batch, channels, height, block, width, block]).transpose(order);
    Ok(gathered.reshape([batch, channels * block * block, height, width]))
}
