//! Lifting gathers and scatters. HLO lets the coordinates and the slices' axes lie anywhere, and
//! the graph wants both last.

use super::{
    lift::{Site, Value},
    literal,
    proto::{Slices, list},
};
use crate::{
    error::{Fault, ensure, refuse},
    ir::{Addressing, Op, ValueId},
    passes::{inverse, permuted},
};

impl Site<'_> {
    pub fn gather(&mut self, axes: &Slices) -> Result<Value, Fault> {
        let ([array, indices], shape) = (self.exactly()?, literal::shape(&self.instruction.shape)?);
        let extents = list(&self.instruction.slice_sizes);
        let (indices, addressing) = self.addressing(axes, indices, extents)?;
        let order = moved_last(shape.rank(), &list(&axes.kept))?;
        let (sizes, mut build) = (permuted(&Vec::from_iter(shape.sizes()), &order), self.build());
        let slices = build.value(shape.dtype(), &sizes);
        build.define(slices, Op::Gather(addressing), &[array, indices]);
        Ok(Value::Array(build.transposed(slices, &inverse(&order))))
    }

    pub fn scatter(&mut self, axes: &Slices) -> Result<Value, Fault> {
        let mut operands = self.arrays();
        let count = operands.len() / 2;
        ensure!(count > 0 && operands.len() % 2 == 1, "it should have an update for each array");
        let (kept, sizes) = (list(&axes.kept), self.sizes(operands[count + 1]));
        let order = moved_last(sizes.len(), &kept)?;

        let mut window = permuted(&sizes, &kept).into_iter();
        let is_dropped =
            |axis: u64| axes.collapsed.contains(&axis) || axes.array_batch.contains(&axis);
        let extent = |axis: usize| if is_dropped(axis as u64) { Some(1) } else { window.next() };
        let Some(extents) = (0..self.sizes(operands[0]).len()).map(extent).collect() else {
            refuse!("its updates have too few axes");
        };
        let addressing;
        (operands[count], addressing) = self.addressing(axes, operands[count], extents)?;
        for update in &mut operands[count + 1..] {
            ensure!(self.sizes(*update) == sizes, "its updates differ in their sizes");
            *update = self.build().transposed(*update, &order);
        }
        self.emit(Op::Scatter(addressing), operands)
    }

    /// Also gives the indices with their coordinates last.
    fn addressing(
        &mut self,
        axes: &Slices,
        indices: ValueId,
        extents: Vec<usize>,
    ) -> Result<(ValueId, Box<Addressing>), Fault> {
        let (sizes, coordinates) = (self.sizes(indices), axes.coordinates as usize);
        let indices = match coordinates == sizes.len() {
            true => self.build().reshaped(indices, &[&sizes[..], &[1]].concat()),
            false => self.build().transposed(indices, &moved_last(sizes.len(), &[coordinates])?),
        };
        let mut theirs = list(&axes.indices_batch);
        theirs.iter_mut().for_each(|axis| *axis -= usize::from(*axis > coordinates));
        let (addressed, collapsed) = (list(&axes.addressed), list(&axes.collapsed));
        let batch = [list(&axes.array_batch), theirs];
        Ok((indices, Box::new(Addressing { addressed, collapsed, batch, extents })))
    }
}

/// The order that has `axes` after all others.
fn moved_last(rank: usize, axes: &[usize]) -> Result<Vec<usize>, Fault> {
    let others = (0..rank).filter(|axis| !axes.contains(axis));
    let order: Vec<usize> = others.chain(axes.iter().copied()).collect();
    ensure!(order.len() == rank, "{axes:?} are not distinct axes of {rank}");
    Ok(order)
}
