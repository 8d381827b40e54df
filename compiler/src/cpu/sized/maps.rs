//! Giving a map's loops their true turns. A loop is cut wherever a digit of one of its arrays begins or ends.

use zmlc_kernel_abi::{Access, Call, Instruction, LinkedInput, MapCall, Nest, Walk};
use zmlc_runtime::Size;

use super::{Storage, axes::Axes};
use crate::{cpu::map::change_walks, ir::Digit, sizes::frames::Frame};

/// Whether it reads at indices, which only a sized call can.
pub(super) fn takes(call: &Call) -> bool {
    let map = match call {
        Call::Map(map) | Call::MapToBytes(map) => map,
        Call::Linked(call) => match &call.input {
            LinkedInput::Mapped(map) => map,
            _ => return false,
        },
        _ => return false,
    };
    map.nests.iter().flat_map(|it| &it.code).any(|it| matches!(it, Instruction::Take(_)))
}

/// An array that a nest goes through, and the axis along which it is read at indices, as its size and stride.
type Through = (usize, Option<(usize, usize)>);

/// In the order of the nest's accesses.
fn arrays(nest: &Nest, out: usize) -> Vec<Through> {
    let reads = nest.code.iter().flat_map(|it| match it {
        &Instruction::Read(operand, _) => vec![(operand.into(), None)],
        Instruction::Take(take) => {
            vec![(take.operand.into(), Some((take.rows, take.stride))), (take.indices.into(), None)]
        }
        _ => Vec::new(),
    });
    [(out, None)].into_iter().chain(reads).collect()
}

/// Makes two loops of one, of which the inner has so many turns.
fn split(nest: &mut Nest, at: usize, inner: usize) -> Option<()> {
    let turns = nest.sizes[at];
    let separates = |walk: &Walk| {
        matches!(walk, Walk::Stride(_))
            || (0..turns).all(|it| walk.at(it) == walk.at(it - it % inner) + walk.at(it % inner))
    };
    (turns.is_multiple_of(inner) && nest.accesses().all(|it| separates(&it.walks[at])))
        .then_some(())?;
    nest.sizes.splice(at..=at, [turns / inner, inner]);
    change_walks(nest, |walks| {
        let part = |count: usize, step: usize| match walks[at] {
            Walk::Stride(stride) => Walk::Stride(stride * step as i64),
            ref table => Walk::of((0..count).map(|turn| table.at(turn * step)).collect()),
        };
        let parts = [part(turns / inner, inner), part(inner, 1)];
        walks.splice(at..=at, parts);
    });
    Some(())
}

/// The loop that runs through a digit, and through all of it. No other may change the digit, and it must start at 0.
fn loop_of(access: &Access, sizes: &[usize], digit: &Digit) -> Option<usize> {
    let (stride, span) = (digit.stride as i64, digit.span() as i64);
    let own = (0..sizes.len())
        .find(|&at| access.walks[at] == Walk::Stride(stride) && sizes[at] == digit.bound)?;
    let is_outside = |at: usize| match &access.walks[at] {
        Walk::Stride(step) => step % span == 0,
        Walk::Table(offsets) => offsets.iter().all(|it| it % span == 0),
    };
    let inside = (0..sizes.len())
        .filter(|&at| at != own && !is_outside(at))
        .map(|at| access.walks[at].span(sizes[at]));
    let [low, high] = inside.fold([access.start % span; 2], |a, b| [a[0] + b[0], a[1] + b[1]]);
    (low >= 0 && high < stride).then_some(own)
}

impl Axes {
    /// `out` is the array that it makes, which gets its digits from the loops.
    pub(super) fn map(&mut self, map: &mut MapCall, out: usize) -> Option<()> {
        self.arrays[..map.operands.len()].iter_mut().for_each(|it| it.is_strided = true);
        // For each loop of each nest, whether it was cut from the one before it.
        let mut cuts = Vec::from_iter(map.nests.iter().map(|it| vec![false; it.sizes.len()]));
        // A nest that reads nothing with a digit learns of it from the result.
        let mut digits = Vec::new();
        for _ in 0..2 {
            digits = map
                .nests
                .iter_mut()
                .zip(&mut cuts)
                .map(|(nest, cuts)| self.loops(nest, cuts, out))
                .collect::<Option<_>>()?;
        }
        let made = Storage { frame: self.arrays[out].frame()?, is_closed_up: true };
        map.nests.iter_mut().zip(cuts).zip(digits).try_for_each(|((nest, cuts), digits)| {
            self.resize(nest, (&cuts, &digits), (out, &made))
        })
    }

    /// The digits of an array that the nest's loops must run through.
    fn looped(&mut self, (array, indexed): Through) -> Option<Vec<Digit>> {
        let frame = self.arrays[array].frame()?;
        let own = indexed.map_or(Some(Frame::default()), |(rows, stride)| {
            frame.along(rows, stride).filter(|it| it.is_prefix(rows)).map(|it| it.scaled(stride))
        })?;
        self.arrays[array].needed.push(frame.clone());
        Some(frame.digits().iter().copied().filter(|it| !own.digits().contains(it)).collect())
    }

    /// Cuts the loops, and gives the digit that each runs through.
    fn loops(
        &mut self,
        nest: &mut Nest,
        cuts: &mut Vec<bool>,
        out: usize,
    ) -> Option<Vec<Option<Digit>>> {
        let all =
            arrays(nest, out).into_iter().map(|it| self.looped(it)).collect::<Option<Vec<_>>>()?;
        loop {
            let edges = nest.accesses().zip(&all).flat_map(|(access, digits)| {
                digits
                    .iter()
                    .flat_map(|it| [it.stride, it.span()])
                    .map(move |edge| (access, edge as i64))
            });
            let cut = |(access, edge): (&Access, i64)| {
                let crossed = |(at, (walk, &turns)): (usize, (&Walk, &usize))| {
                    let turn = match walk {
                        &Walk::Stride(stride) => {
                            (stride > 0 && edge % stride == 0).then(|| (edge / stride) as usize)?
                        }
                        Walk::Table(offsets) => offsets.iter().position(|&it| it == edge)?,
                    };
                    (turn > 1 && turn < turns).then_some((at, turn))
                };
                access.walks.iter().zip(&nest.sizes).enumerate().find_map(crossed)
            };
            let Some((at, inner)) = edges.into_iter().find_map(cut) else { break };
            split(nest, at, inner)?;
            cuts.insert(at + 1, true);
        }
        let mut found = vec![None; nest.sizes.len()];
        for (access, digits) in nest.accesses().zip(&all) {
            for digit in digits {
                found[loop_of(access, &nest.sizes, digit)?].get_or_insert(*digit);
            }
        }
        for (walk, digit) in
            nest.out.walks.iter().zip(&found).filter_map(|(walk, digit)| Some((walk, (*digit)?)))
        {
            match *walk {
                Walk::STILL => {}
                Walk::Stride(stride @ 1..) => self.arrays[out]
                    .needed
                    .push(Frame::new([Digit { stride: stride as usize, ..digit }])?),
                _ => return None,
            }
        }
        Some(found)
    }

    /// Loops that were one become one again if no array has a gap between them.
    fn resize(
        &mut self,
        nest: &mut Nest,
        (cuts, digits): (&[bool], &[Option<Digit>]),
        (out, made): (usize, &Storage),
    ) -> Option<()> {
        let all = arrays(nest, out);
        let storages = Vec::from_iter(all.iter().enumerate().map(|(at, it)| {
            if at == 0 { made.clone() } else { self.arrays[it.0].storage.clone() }
        }));
        let mut turns = Vec::from_iter(
            nest.sizes
                .iter()
                .zip(digits)
                .map(|(&size, digit)| digit.map_or(size.into(), |it| self.formulas.size(&it))),
        );
        for at in (1..nest.sizes.len()).rev().filter(|&at| cuts[at]) {
            let continues = |(access, storage): (&Access, &Storage)| match access.walks[at - 1..=at]
            {
                [Walk::Stride(outer), Walk::Stride(inner)] => {
                    self.formulas.offset(storage, outer)
                        == self.formulas.offset(storage, inner) * turns[at]
                }
                _ => false,
            };
            if nest.accesses().zip(&storages).all(continues) {
                let inner = turns.remove(at);
                turns[at - 1] = turns[at - 1] * inner;
                nest.sizes.remove(at);
                change_walks(nest, |walks| _ = walks.remove(at - 1));
            }
        }
        // A table has an offset for each turn of the bound.
        let fits = |it: &Access| {
            it.walks.iter().zip(&turns).all(|(walk, turns): (_, &Size)| {
                matches!(walk, Walk::Stride(_)) || turns.fixed().is_some()
            })
        };
        nest.accesses().all(fits).then_some(())?;
        nest.sizes = turns.into_iter().map(|it| self.formulas.code(it)).collect();
        for (Access { start, walks }, storage) in nest.accesses_mut().zip(&storages) {
            let each = walks.iter_mut().flat_map(|walk| match walk {
                Walk::Stride(stride) => std::slice::from_mut(stride),
                Walk::Table(offsets) => offsets,
            });
            // A step that goes on along one axis and back along another is no place by itself, but it leads to one.
            let first = self.formulas.offset(storage, *start);
            for step in each {
                let own = self.formulas.offset(storage, *start + *step) - first;
                *step = self.formulas.code(own) as i64;
            }
            *start = self.formulas.code(first) as i64;
        }
        for instruction in &mut nest.code {
            let Instruction::Take(take) = instruction else { continue };
            let storage = &self.arrays[usize::from(take.operand)].storage;
            let rows =
                self.formulas.count(&storage.frame.along(take.rows, take.stride)?, take.rows);
            let stride = self.formulas.offset(storage, take.stride as i64);
            (take.rows, take.stride) = (self.formulas.code(rows), self.formulas.code(stride));
            (take.place.walks.iter().filter(|it| **it != Walk::STILL).count() <= 1).then_some(())?;
        }
        Some(())
    }
}
