//! Where the elements of an axis that varies lie among its padding.
//!
//! A reshape that merges axes moves nothing: the merged axis has their padding in its midst. It is closed up only for an op that needs that.

use crate::ir::Composite;
use std::collections::HashMap;

use zmlc_runtime::{DType, Shape, Size, shape, shapes::Symbol};

use crate::{
    Tensor,
    error::{Fault, refuse},
    ir::{Addressing, Digit, Op, SizeOp},
    trace::node::emit,
};

/// With so many elements, moving them is left to a kernel where there is one.
const FEWEST_TO_MARK: usize = 2048;

/// How much the graph says of a part's size. Later kinds take precedence when operands meet.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    /// Nothing, and all its positions hold the same values.
    Uniform,
    /// Nothing.
    Free,
    /// It follows from a `Within`.
    Declared,
}

/// One of the axes that an axis was merged from. Its first `size` positions count.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Part {
    pub bound: usize,
    pub size: Size,
    pub kind: Kind,
}

/// Its parts, outermost first. There is at least one.
pub(super) type Layout = Vec<Part>;

/// A value of the open graph, as the bounded one has it.
#[derive(Clone)]
pub(super) struct Held {
    pub tensor: Tensor,
    pub axes: Vec<Layout>,
}

impl Part {
    /// An axis of this size by itself. Passes take an axis of one element for none, so no bound is 1.
    pub fn of(size: Size, kind: Kind) -> Part {
        match size.fixed() {
            Some(number) => Part::fixed(number.max(0) as usize),
            None => Part { bound: size.most().max(2) as usize, size, kind },
        }
    }

    pub fn fixed(bound: usize) -> Part {
        Part { bound, size: bound.into(), kind: Kind::Free }
    }

    pub fn is_open(&self) -> bool {
        self.size.fixed().is_none()
    }

    pub fn is_declared(&self) -> bool {
        self.kind == Kind::Declared
    }
}

pub(super) fn bound(layout: &[Part]) -> usize {
    layout.iter().map(|it| it.bound).fold(1, usize::saturating_mul)
}

pub(super) fn padded(dtype: DType, axes: &[Layout]) -> Shape {
    Shape::new(dtype, axes.iter().map(|it| bound(it)))
}

/// With neighbours that do not vary as one part.
fn tidied(parts: impl IntoIterator<Item = Part>) -> Layout {
    let mut layout = Layout::new();
    for part in parts.into_iter().filter(|it| it.size != 1) {
        match layout.last_mut().filter(|last| !last.is_open() && !part.is_open()) {
            Some(last) => *last = Part::fixed(last.bound * part.bound),
            None => layout.push(part),
        }
    }
    if layout.is_empty() { vec![Part::fixed(1)] } else { layout }
}

/// Whether the same elements lie in the same places, if the two axes are equally long.
pub(super) fn is_alike(a: &[Part], b: &[Part]) -> bool {
    let same = |(at, (a, b)): (usize, (&Part, &Part))| {
        a.bound == b.bound && a.is_open() == b.is_open() && (at == 0 || a.size == b.size)
    };
    a.len() == b.len() && a.iter().zip(b).enumerate().all(same)
}

/// Takes an axis of this size off the end of some parts, if they can be cut there.
fn take_last(parts: &mut Layout, mut size: Size) -> Option<Layout> {
    let mut taken = Layout::new();
    while size != 1 {
        let part = parts.pop()?;
        if let Some(rest) = size.exactly_over(part.size) {
            taken.push(part);
            size = rest;
            continue;
        }
        let inner = usize::try_from(size.fixed()?)
            .ok()
            .filter(|&it| it > 0 && part.bound.is_multiple_of(it) && part.bound > it)?;
        parts.push(Part {
            bound: part.bound / inner,
            size: part.size.exactly_over(inner)?,
            ..part
        });
        taken.push(Part::fixed(inner));
        break;
    }
    Some(tidied(taken.into_iter().rev()))
}

/// The value of each symbol that has one so far.
#[derive(Default)]
pub(super) struct Symbols(pub HashMap<Symbol, Tensor>);

impl Symbols {
    fn apply(&self, op: SizeOp, first: Option<Tensor>, shape: Shape) -> Result<Tensor, Fault> {
        let mut operands = Vec::from_iter(first);
        for symbol in op.symbols() {
            let Some(&value) = self.0.get(&symbol) else {
                refuse!("the size {} belongs to no input of this program", Size::from(symbol))
            };
            operands.push(value);
        }
        emit(Op::Size(op), &operands).result(shape)
    }

    pub fn value(&self, size: Size, dtype: DType) -> Result<Tensor, Fault> {
        match size.fixed() {
            Some(number) => Tensor::splat(Shape::scalar(dtype), number),
            None => Ok(self.apply(SizeOp::Value(size), None, shape![; i64])?.convert(dtype)),
        }
    }

    /// The same value, of which the graph knows the sizes of just those axes that pass `test`.
    pub fn declaring(&self, held: &Held, test: impl Fn(usize) -> bool) -> Result<Held, Fault> {
        let mut parts = held
            .axes
            .iter()
            .enumerate()
            .flat_map(|(axis, it)| it.iter().map(move |part| (axis, part)));
        match parts.all(|(axis, part)| !part.is_open() || part.is_declared() == test(axis)) {
            true => Ok(held.clone()),
            false => self.stating(held, test),
        }
    }

    pub fn declared(&self, held: &Held) -> Result<Held, Fault> {
        self.declaring(held, |_| true)
    }

    /// As a static op must take it.
    pub fn undeclared(&self, held: &Held) -> Result<Held, Fault> {
        self.declaring(held, |_| false)
    }

    /// Likewise, even if that says nothing new. No pass sees through it.
    pub fn stating(&self, held: &Held, test: impl Fn(usize) -> bool) -> Result<Held, Fault> {
        let (mut axes, mut digits, mut stride) = (held.axes.clone(), Vec::new(), 1);
        for (axis, layout) in axes.iter_mut().enumerate().rev() {
            for part in layout.iter_mut().rev() {
                if part.is_open() && test(axis) {
                    part.kind = Kind::Declared;
                    digits.insert(0, Digit { stride, bound: part.bound, size: part.size });
                } else {
                    part.kind = part.kind.min(Kind::Free);
                }
                stride = part.bound.saturating_mul(stride);
            }
        }
        match held.tensor.shape.is_empty() {
            true => Ok(Held { tensor: held.tensor, axes }),
            false => Ok(Held {
                tensor: self.apply(
                    SizeOp::Within(digits),
                    Some(held.tensor),
                    held.tensor.shape.clone(),
                )?,
                axes,
            }),
        }
    }

    /// The same value with another layout along one axis, whose kinds mean nothing.
    pub fn laid(&self, held: &Held, axis: usize, to: &[Part]) -> Result<Held, Fault> {
        let (from, mut axes) = (&held.axes[axis], held.axes.clone());
        let as_kind = |kind: Kind| {
            Vec::from_iter(to.iter().map(|&it| if it.is_open() { Part { kind, ..it } } else { it }))
        };
        if is_alike(from, to) {
            return Ok(held.clone());
        } else if held.tensor.shape.is_empty() || bound(to) == 0 {
            axes[axis] = as_kind(Kind::Free);
            axes.iter_mut().flatten().for_each(|it| it.kind = it.kind.min(Kind::Free));
            return Ok(Held {
                tensor: Tensor::splat(padded(held.tensor.dtype(), &axes), 0)?,
                axes,
            });
        } else if [&from[..], to]
            .iter()
            .all(|it| it[0].is_open() && !it[1..].iter().any(Part::is_open))
            && bound(from) == bound(to)
        {
            // In both, the elements that count come first.
            axes[axis] =
                as_kind(if from.len() > 1 { from[0].kind.max(Kind::Free) } else { from[0].kind });
            let (moved, [ours, theirs]) = (
                Held { tensor: held.tensor, axes },
                [&from[..], to].map(|it| it.iter().map(|it| it.size).product::<Size>()),
            );
            return if ours == theirs || !from[0].is_declared() {
                Ok(moved)
            } else {
                self.stating(&moved, |it| moved.axes[it].iter().any(Part::is_declared))
            };
        } else if from.iter().all(|it| it.kind == Kind::Uniform) {
            axes[axis] = as_kind(Kind::Uniform);
            let own =
                if bound(from) == bound(to) { held.tensor } else { held.tensor.slice(axis, ..1) };
            return Ok(Held { tensor: own.broadcast_to(&padded(own.dtype(), &axes)), axes });
        } else if let ([own], [wanted]) = (&from[..], to)
            && !own.is_declared()
        {
            axes[axis] = as_kind(Kind::Free);
            let tensor = match wanted.bound.checked_sub(own.bound) {
                Some(0) => held.tensor,
                Some(more) => held.tensor.pad(axis, 0, more as isize, 0),
                None => held.tensor.slice(axis, ..wanted.bound),
            };
            return Ok(Held { tensor, axes });
        }
        // From each place to the number of its element, and from that to its old place.
        let (mut number, mut place) = (Tensor::arange(bound(to), DType::I32), Tensor::new(0));
        for layouts in [(to, false), (&from[..], true)] {
            let (mut rest, mut stride) = (number, Tensor::new(1));
            for (at, part) in layouts.0.iter().enumerate().rev() {
                let mut radices = [
                    Tensor::scalar(part.bound, DType::I32),
                    self.value(part.size.maximum(1), DType::I32)?,
                ];
                radices.rotate_left(usize::from(layouts.1));
                place += if at == 0 { rest } else { rest % radices[0] } * stride;
                (rest, stride) = (rest / radices[0], stride * radices[1]);
            }
            (number, place) = (place, Tensor::new(0));
        }
        let made =
            self.taken(held, axis, &Held { tensor: number, axes: vec![as_kind(Kind::Free)] })?;
        if from.len().max(to.len()) == 1
            || made.tensor.shape.len() < FEWEST_TO_MARK
            || made.tensor.dtype().bits() < 8
        {
            return Ok(made);
        }
        let places =
            Held { tensor: Tensor::splat(made.tensor.shape.clone(), 0)?, axes: made.axes.clone() };
        let (from, places, made) =
            (self.declared(held)?, self.stating(&places, |_| true)?, self.declared(&made)?);
        Ok(Held {
            tensor: made.tensor.stands_for(Composite::Relaid, &[from.tensor, places.tensor])?,
            ..made
        })
    }

    /// What lies at these i32 places of one axis. They are a vector or a scalar.
    pub fn taken(&self, held: &Held, axis: usize, places: &Held) -> Result<Held, Fault> {
        if let ([to], true) =
            (&places.axes[..], held.axes[axis].iter().all(|it| it.kind == Kind::Uniform))
        {
            return self.laid(held, axis, to);
        }
        let is_declared = |axis: usize| held.axes[axis].iter().any(Part::is_declared);
        // A kernel may close up what is declared, and the places count the padding.
        let source = if held.axes[axis].len() > 1 {
            self.declaring(held, |it| it != axis && is_declared(it))?
        } else {
            held.clone()
        };
        let mut places = Held {
            tensor: places.tensor.unsqueeze(-1),
            axes: [&places.axes[..], &[vec![Part::fixed(1)]]].concat(),
        };
        places = self.stating(&places, |_| places.axes[0].len() == 1)?;
        let mut extents = Vec::from_iter(source.tensor.shape.sizes());
        extents[axis] = 1;
        let addressing = Addressing {
            addressed: vec![axis],
            collapsed: vec![axis],
            batch: Default::default(),
            extents,
        };
        let own = &places.axes[..places.axes.len() - 1];
        let gathered = [own, &source.axes[..axis], &source.axes[axis + 1..]].concat();
        let tensor = emit(Op::Gather(addressing.into()), &[source.tensor, places.tensor])
            .result(padded(source.tensor.dtype(), &gathered))?;
        let axes = [&source.axes[..axis], own, &source.axes[axis + 1..]].concat();
        let held =
            Held { tensor: if own.is_empty() { tensor } else { tensor.move_axis(0, axis) }, axes };
        if own.iter().any(|it| it.len() > 1) { self.declared(&held) } else { Ok(held) }
    }

    /// With no padding in the midst of this axis, whose size is given.
    pub fn closed_up(&self, held: &Held, axis: usize, size: Size) -> Result<Held, Fault> {
        if held.axes[axis].len() == 1 {
            Ok(held.clone())
        } else {
            self.laid(held, axis, &[Part::of(size, Kind::Free)])
        }
    }

    /// As it lies in a program's inputs and outputs, with nothing declared.
    pub fn plain(&self, held: &Held, sizes: &[Size]) -> Result<Held, Fault> {
        let lay = |held: Held, (axis, &size): (usize, &Size)| {
            self.laid(&held, axis, &[Part::of(size, Kind::Free)])
        };
        self.undeclared(&sizes.iter().enumerate().try_fold(held.clone(), lay)?)
    }

    /// Gives an axis of each value the layout of the one that says most, and gives that layout with all that they say.
    pub fn aligned(&self, values: &mut [Held], axes: &[usize]) -> Result<Layout, Fault> {
        let layouts = |values: &[Held]| {
            Vec::from_iter(values.iter().zip(axes).map(|(it, &axis)| it.axes[axis].clone()))
        };
        // An axis that does not vary is what the others must be.
        let say = |it: &Layout| {
            (
                it.iter().all(|it| !it.is_open()),
                it.iter().filter(|it| it.is_open()).map(|it| it.kind).max(),
            )
        };
        let mut best = layouts(values).into_iter().rev().max_by_key(say).unwrap_or_default();
        for (held, &axis) in values.iter_mut().zip(axes) {
            *held = self.laid(held, axis, &best)?;
        }
        let all = layouts(values);
        best.iter_mut().enumerate().for_each(|(at, part)| {
            part.kind = all.iter().map(|it| it[at].kind).fold(Kind::Uniform, Kind::max)
        });
        Ok(best)
    }

    /// The same elements in axes of these sizes.
    pub fn reshaped(&self, held: &Held, sizes: &[Size]) -> Result<Held, Fault> {
        let mut parts =
            Vec::from_iter(tidied(held.axes.concat()).into_iter().filter(|it| it.size != 1));
        let (mut rest, mut last) =
            (if sizes.is_empty() { vec![1.into()] } else { sizes.to_vec() }, Vec::new());
        while let Some(&size) = rest.last() {
            let mut left = parts.clone();
            let Some(layout) =
                take_last(&mut left, size).filter(|_| rest.len() > 1 || left.is_empty())
            else {
                break;
            };
            last.insert(0, layout);
            parts = left;
            rest.pop();
        }
        let (mut held, mut axes) = (held.clone(), Vec::new());
        if !rest.is_empty() {
            while rest.len() > 1
                && let Some(count) = (0..=parts.len()).find(|&count| {
                    parts[..count].iter().map(|it| it.size).product::<Size>() == rest[0]
                })
            {
                axes.push(tidied(parts.drain(..count)));
                rest.remove(0);
            }
            // What lies between the axes that stay is gathered.
            let merged = [&axes[..], &[tidied(parts)], &last].concat();
            held = Held {
                tensor: held.tensor.reshape(padded(DType::F32, &merged).dims()),
                axes: merged,
            };
            let wanted = Vec::from_iter(rest.iter().map(|&size| Part::of(size, Kind::Free)));
            held = self.laid(&held, axes.len(), &tidied(wanted.clone()))?;
            let mut kinds =
                held.axes[axes.len()].iter().filter(|it| it.is_open()).map(|it| it.kind);
            let middle = wanted.into_iter().map(|it| {
                vec![Part {
                    kind: it.is_open().then(|| kinds.next()).flatten().unwrap_or(it.kind),
                    ..it
                }]
            });
            last = held.axes[axes.len() + 1..].to_vec();
            axes = held.axes[..axes.len()].iter().cloned().chain(middle).collect();
        }
        axes.extend(last);
        axes.truncate(sizes.len());
        Ok(Held { tensor: held.tensor.reshape(padded(DType::F32, &axes).dims()), axes })
    }
}
