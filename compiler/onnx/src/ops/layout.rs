//! Reshaping, reordering, joining and repeating.

use zmlc_compiler::Tensor;
use zmlc_runtime::Shape;

use super::{
    Operator, one,
    sizes::{dims, divided, product, sizes},
};
use crate::{
    arrays,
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
        Ok(x.reshape([product(&sizes(x)[..at]), product(&sizes(x)[at..])]))
    }),
    one("Reshape", "allowzero", reshape),
    one("SpaceToDepth", "blocksize mode", space_to_depth),
    one("Squeeze", "axes", |n| {
        let x = n.input(0)?;
        Ok(match n.get::<Vec<i64>>(("axes", 1))?.filter(|given| !given.is_empty()) {
            Some(given) => x.squeeze(axes(&given, x.rank())?),
            None => x.reshape(x.shape().sizes().filter(|&size| size != 1)),
        })
    }),
    one("Tile", "", |n| {
        let (x, counts) = (n.input(0)?, n.need::<Vec<usize>>(1)?);
        ensure!(counts.len() == x.rank(), "it has {} counts for {x}", counts.len());
        let repeated = counts.into_iter().enumerate().filter(|&(_, count)| count != 1);
        Ok(repeated.fold(x, |x, (axis, count)| x.repeat(axis, count)))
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
        let (new, mut old) = (axes(&given, rank)?, x.shape().sizes());
        Ok(x.reshape(
            (0..rank).filter_map(|axis| if new.contains(&axis) { Some(1) } else { old.next() }),
        ))
    }),
];

fn reshape(n: &Call<'_, '_>) -> Result<Tensor> {
    let (x, asked, keeps_zero) = (n.input(0)?, n.need::<Vec<i64>>(1)?, n.flag("allowzero")?);
    let misfit = || fault!("{x} cannot become {asked:?}");
    let size = |(axis, &size): (usize, &i64)| match size {
        0 if !keeps_zero => x.shape().sizes().nth(axis),
        -1 => Some(1),
        _ => size.try_into().ok(),
    };
    let mut sizes: Vec<usize> =
        asked.iter().enumerate().map(size).collect::<Option<_>>().ok_or_else(misfit)?;
    if let Some(open) = asked.iter().position(|&size| size == -1) {
        ensure!(!asked[open + 1..].contains(&-1), "only one size may be -1");
        sizes[open] = x.shape().len().checked_div(product(&sizes)).ok_or_else(misfit)?;
    }
    if product(&sizes) == x.shape().len() { Ok(x.reshape(sizes)) } else { Err(misfit()) }
}

/// Both sides broadcast.
fn expand(n: &Call<'_, '_>) -> Result<Tensor> {
    let x = n.input(0)?;
    let mut wanted = Vec::from_iter(arrays::shape(&n.need::<Vec<i64>>(1)?, x.dtype())?.sizes());
    wanted.splice(0..0, vec![1; x.rank().saturating_sub(wanted.len())]);
    for (wanted, size) in wanted.iter_mut().rev().zip(x.shape().sizes().rev()) {
        match (*wanted, size) {
            (1, _) => *wanted = size,
            (_, 1) => {}
            (wanted, size) if wanted == size => {}
            (wanted, _) => refuse!("a size of {size} in {x} cannot become {wanted}"),
        }
    }
    Ok(x.broadcast_to(&Shape::new(x.dtype(), wanted)))
}

/// The block's size, and whether a block's positions vary slower than the channels.
fn blocks(n: &Call<'_, '_>) -> Result<(usize, bool)> {
    Ok((n.positive("blocksize", None)?, n.choice("mode", &[("DCR", true), ("CRD", false)])?))
}

fn depth_to_space(n: &Call<'_, '_>) -> Result<Tensor> {
    let (x, (block, blocks_first)) = (n.input(0)?, blocks(n)?);
    let [batch, depth, height, width] = dims(x)?;
    let channels = divided(depth, block * block, "positions of a block")?;
    let spread = match blocks_first {
        true => {
            x.reshape([batch, block, block, channels, height, width]).transpose([0, 3, 4, 1, 5, 2])
        }
        false => {
            x.reshape([batch, channels, block, block, height, width]).transpose([0, 1, 4, 2, 5, 3])
        }
    };
    Ok(spread.reshape([batch, channels, product(&[height, block]), product(&[width, block])]))
}

fn space_to_depth(n: &Call<'_, '_>) -> Result<Tensor> {
    let (x, (block, blocks_first)) = (n.input(0)?, blocks(n)?);
    let [batch, channels, height, width] = dims(x)?;
    let (height, width) = (divided(height, block, "rows")?, divided(width, block, "columns")?);
    let order = if blocks_first { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    let gathered = x.reshape([batch, channels, height, block, width, block]).transpose(order);
    Ok(gathered.reshape([batch, product(&[channels, block, block]), height, width]))
}
