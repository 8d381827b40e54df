//! Passing tensors into and out of a branch or a loop, whose blocks each have fixed types.

use crate::call::Call;
use std::cell::RefCell;

use zmlc_compiler::{Tensor, ops::rules};
use zmlc_runtime::{DType, Shape, Size};

use crate::{
    fault::{Fault, Result, ensure},
    value::Value,
};

/// The first fault in a block's closure, which cannot return one.
#[derive(Default)]
pub(super) struct Failure(RefCell<Option<Fault>>);

impl Failure {
    pub fn or<T>(&self, result: Result<T>, stand_in: T) -> T {
        result.map_err(|fault| _ = self.0.borrow_mut().get_or_insert(fault)).unwrap_or(stand_in)
    }

    pub fn check(self) -> Result<()> {
        self.0.into_inner().map_or(Ok(()), Err)
    }
}

pub(super) fn tensors(values: &[Value]) -> Result<Vec<Tensor>> {
    values.iter().map(Value::tensor).collect()
}

pub(super) fn traced(tensors: Vec<Tensor>) -> Vec<Value> {
    tensors.into_iter().map(Value::Traced).collect()
}

/// A condition's value, if it is known now. One that is left out holds.
pub(super) fn truth(value: &Value) -> Option<bool> {
    match value {
        Value::Known(array) => array.item().ok(),
        Value::Nothing => Some(true),
        _ => None,
    }
}

/// Traces something only to see what it gives. No tensor of that may be used, but for its shape.
pub(super) fn rehearse<T>(n: &Call<'_, '_>, body: impl FnOnce() -> Result<T>) -> Result<T> {
    let (flag, before) = (&n.scope.walk.rehearses, n.scope.walk.rehearses.replace(true));
    let outcome = rules::rehearsed(body);
    flag.set(before);
    outcome.map_err(|error| Fault { is_placed: true, ..Fault::new(error) })?
}

/// In a rehearsal, a tensor whose values are not known while importing.
pub(super) fn opaque(dtype: DType, sizes: Vec<Size>) -> Tensor {
    rules::seed().at(0, 0).convert(dtype).broadcast_to(&Shape::new(dtype, sizes))
}

/// A size that is never below this one, which a rehearsal gave, and that holds outside of that too.
pub(super) fn room_for(size: Size) -> Size {
    match size.symbols().iter().all(|it| it.serial == 0) {
        _ if size.most() >= rules::limit().most()
            && size.symbols().iter().any(|it| it.serial > 0) =>
        {
            rules::limit()
        }
        true => size,
        false => size.most().into(),
    }
}

/// The axes whose sizes differ, each with its tensor and its room. They are padded to that, and their sizes go along as values.
#[derive(Default)]
pub(super) struct Carrier(Vec<(usize, usize, Size)>);

impl Carrier {
    /// Takes in the axes along which two lists differ, with what `room` gives for their sizes. Says whether there were new ones.
    pub fn admit(
        &mut self,
        a: &[Tensor],
        b: &[Tensor],
        room: impl Fn(Size, Size) -> Size,
    ) -> Result<bool> {
        let agree = |(a, b): (&Tensor, &Tensor)| a.rank() == b.rank() && a.dtype() == b.dtype();
        ensure!(
            a.len() == b.len() && a.iter().zip(b).all(agree),
            "{a:?} and {b:?} differ in their types or numbers of axes"
        );
        let known = self.0.len();
        for (at, (a, b)) in a.iter().zip(b).enumerate() {
            for axis in (0..a.rank()).filter(|&axis| a.size(axis) != b.size(axis)) {
                if !self.0.iter().any(|it| (it.0, it.1) == (at, axis)) {
                    self.0.push((at, axis, room(a.size(axis), b.size(axis))));
                }
            }
        }
        Ok(self.0.len() > known)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// In a rehearsal, what `unpacked` would give. Nested blocks are then traced once more for each level, and not twice as often.
    pub fn imagined(&self, like: &[Tensor]) -> Vec<Tensor> {
        let mut sizes = Vec::from_iter(like.iter().map(|it| Vec::from_iter(it.shape().extents())));
        self.0.iter().for_each(|&(at, axis, room)| {
            sizes[at][axis] = opaque(DType::I64, Vec::new()).counted(room)
        });
        like.iter().zip(sizes).map(|(it, sizes)| opaque(it.dtype(), sizes)).collect()
    }

    pub fn packed(&self, mut tensors: Vec<Tensor>) -> Vec<Tensor> {
        for &(at, axis, room) in &self.0 {
            let size = tensors[at].size(axis);
            let padded = tensors[at].pad(axis, 0, room - size, 0);
            tensors[at] = padded;
            tensors.push(Tensor::from_size(size, DType::I64));
        }
        tensors
    }

    pub fn unpacked(&self, mut tensors: Vec<Tensor>) -> Vec<Tensor> {
        let sizes = tensors.split_off(tensors.len().saturating_sub(self.0.len()));
        for (&(at, axis, room), size) in self.0.iter().zip(sizes) {
            tensors[at] = tensors[at].slice(axis, ..size.counted(room));
        }
        tensors
    }
}
