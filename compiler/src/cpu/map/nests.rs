//! Writing the loops that compute one value from those that lie in memory.

use std::collections::HashMap;
use zmlc_kernel_abi::{Element, Take, Walk};

use zmlc_kernel_abi::{Access, Instruction, MapCall, Nest};
use zmlc_runtime::DType;

use super::{
    forms::{Form, Formula, element},
    index::{self, Change, Domain, Followed, combine, confine, coordinates, still, strides},
    order::arranged,
};
use crate::{
    ir::{Op, ValueId},
    passes::fusing::{analysis::Analysis, rewrite::OPERANDS},
};

/// The most nests in a call, instructions in a nest, and ops that are looked through in a row.
const MOST_NESTS: usize = 192;
const MOST_INSTRUCTIONS: usize = 64;
const DEEPEST: usize = 160;
/// Starting a nest takes about as long as this many turns.
const NEST_TURNS: usize = 256;

/// Why a nest cannot be written as it is: the value that is in the way, and what would help.
type Obstacle = (ValueId, Option<Change>);

pub(super) struct Writer<'a> {
    pub analysis: &'a Analysis<'a>,
    pub forms: &'a [Option<Form>],
    /// For each value, whether it is read from memory.
    pub stored: &'a [bool],
    pub root: ValueId,
}

/// The code of one nest so far.
struct Code<'a> {
    loops: &'a [usize],
    operands: &'a mut Vec<ValueId>,
    instructions: Vec<Instruction>,
    known: HashMap<(ValueId, Access), u8>,
}

impl Writer<'_> {
    /// The call and its operands. The error is a value that must be in memory first, or the root if it has no call.
    pub fn call(&self) -> Result<(MapCall, Vec<ValueId>), ValueId> {
        let (fold, looped) = match (&self.forms[self.root], self.analysis.maker(self.root)) {
            (Some(Form::Folded(fold, _)), Some(node)) => (Some(*fold), node.operands[0]),
            _ => (None, self.root),
        };
        let len = self.analysis.shape(looped).len();
        let (mut pending, mut nests, mut operands) = (vec![Domain::whole(len)], vec![], vec![]);
        while let Some(domain) = pending.pop() {
            let has_room = nests.len() + pending.len() < MOST_NESTS.min(len / NEST_TURNS);
            let before = operands.len();
            match self.nest(looped, &domain, &mut operands) {
                Ok(nest) => {
                    let is_wide = |&id: &ValueId| {
                        matches!(self.analysis.shape(id).dtype(), DType::F32 | DType::I32)
                            || self.analysis.shape(id).len() == 1
                    };
                    let wide = operands.iter().chain([&self.root]).all(is_wide);
                    nests.push(arranged(nest, fold.is_some(), wide));
                }
                Err((_, Some(change))) if has_room || matches!(change, Change::Split { .. }) => {
                    operands.truncate(before);
                    pending.extend(domain.changed(change));
                }
                Err((value, _)) => return Err(value),
            }
        }
        let elements = operands.iter().map(|&id| match self.analysis.shape(id).dtype() {
            DType::I32 => Some(Element::Index),
            dtype => element(dtype),
        });
        let elements = elements.collect::<Option<_>>().ok_or(self.root)?;
        Ok((MapCall { operands: elements, fold, nests }, operands))
    }

    fn nest(
        &self,
        looped: ValueId,
        Domain { loops, position }: &Domain,
        operands: &mut Vec<ValueId>,
    ) -> Result<Nest, Obstacle> {
        let mut out = position.clone();
        if let Some(Form::Folded(_, axes)) = &self.forms[self.root] {
            let all = coordinates(position, loops, &self.analysis.sizes(looped));
            let all = all.map_err(|change| (self.root, change))?;
            let kept = all.iter().enumerate().filter(|it| !axes.contains(&it.0)).map(|it| it.1);
            out = combine(0, loops, kept.zip(strides(&self.analysis.sizes(self.root))));
        }
        let mut code = Code { loops, operands, instructions: Vec::new(), known: HashMap::new() };
        self.value(&mut code, looped, position.clone(), 0)?;
        Ok(Nest { sizes: loops.clone(), out, code: code.instructions })
    }

    /// The instruction that gives `value` at this position.
    fn value(
        &self,
        code: &mut Code<'_>,
        value: ValueId,
        position: Access,
        depth: usize,
    ) -> Result<u8, Obstacle> {
        let key = (value, position);
        if let Some(&known) = code.known.get(&key) {
            return Ok(known);
        }
        let form = self.forms[value].as_ref().filter(|_| !self.stored[value] || value == self.root);
        let is_full = depth >= DEEPEST || code.instructions.len() >= MOST_INSTRUCTIONS;
        let made = match form {
            None => self.read(code, value, key.1.clone())?,
            Some(_) if is_full => return Err((value, None)),
            Some(Form::Computed(formula)) => self.formula(code, formula, &key.1, depth + 1)?,
            Some(Form::Taken(axis, kept)) => self.take(code, value, (*axis, kept), &key.1)?,
            Some(form) => {
                let found = self.source(value, form, &key.1, code.loops);
                let (source, position) = found.map_err(|change| (value, change))?;
                self.value(code, source, position, depth + 1)?
            }
        };
        code.known.insert(key, made);
        Ok(made)
    }

    fn read(&self, code: &mut Code<'_>, value: ValueId, position: Access) -> Result<u8, Obstacle> {
        if let Some(Op::Constant(array)) = self.analysis.maker(value).map(|node| &node.op)
            && let (1, Some(number)) = (array.shape().len(), array.scalars().next())
        {
            return self.push(code, Instruction::Number((number.to_f64() as f32).to_bits()));
        }
        let operand = self.operand(code, value)?;
        self.push(code, Instruction::Read(operand, position))
    }

    fn operand(&self, code: &mut Code<'_>, value: ValueId) -> Result<u8, Obstacle> {
        let known = code.operands.iter().position(|&id| id == value);
        let at = known.unwrap_or(code.operands.len());
        code.operands.extend(known.is_none().then_some(value));
        (at < OPERANDS).then_some(at as u8).ok_or((self.root, None))
    }

    fn take(
        &self,
        code: &mut Code<'_>,
        value: ValueId,
        ((rows, stride), kept): ((usize, i64), &[(usize, i64)]),
        position: &Access,
    ) -> Result<u8, Obstacle> {
        let operands = &self.analysis.maker(value).ok_or((value, None))?.operands;
        let sizes = Vec::from_iter(
            [self.analysis.shape(operands[1]).len()].into_iter().chain(kept.iter().map(|it| it.0)),
        );
        let mut all =
            coordinates(position, code.loops, &sizes).map_err(|change| (value, change))?;
        let place = all.remove(0);
        if place.walks.iter().filter(|it| **it != Walk::STILL).count() > 1 {
            return Err((value, None));
        }
        // The source is followed with one more loop, along the axis that the indices pick from.
        let (mut access, loops) = (
            combine(0, code.loops, all.iter().zip(kept.iter().map(|it| it.1))),
            [code.loops, &[rows]].concat(),
        );
        access.walks.push(Walk::Stride(stride));
        let (first, instructions) =
            (code.instructions.len(), std::mem::take(&mut code.instructions));
        let mut own =
            Code { loops: &loops, operands: code.operands, instructions, known: HashMap::new() };
        let made = self.value(&mut own, operands[0], access, 0).map_err(|_| (operands[0], None))?;
        code.instructions = own.instructions;
        let indices = self.operand(code, operands[1])?;
        for instruction in &mut code.instructions[first..] {
            let Instruction::Read(operand, access) = instruction else {
                if let Instruction::Take(_) = instruction {
                    return Err((operands[0], None));
                }
                continue;
            };
            match access.walks.pop() {
                Some(Walk::STILL) => {}
                Some(Walk::Stride(stride @ 1..)) => {
                    let (operand, access, place) = (*operand, access.clone(), place.clone());
                    *instruction = Instruction::Take(
                        Take { operand, access, indices, place, stride: stride as usize, rows }
                            .into(),
                    );
                }
                _ => return Err((operands[0], None)),
            }
        }
        Ok(made)
    }

    fn push(&self, code: &mut Code<'_>, instruction: Instruction) -> Result<u8, Obstacle> {
        code.instructions.push(instruction);
        u8::try_from(code.instructions.len() - 1).map_err(|_| (self.root, None))
    }

    fn formula(
        &self,
        code: &mut Code<'_>,
        formula: &Formula,
        position: &Access,
        depth: usize,
    ) -> Result<u8, Obstacle> {
        let mut part = |formula: &Formula| self.formula(code, formula, position, depth);
        let instruction = match formula {
            &Formula::Value(value) => {
                // Past half of what a nest can hold, a chain is cut, so that the ops above it still fit.
                let is_deep = depth > MOST_INSTRUCTIONS && self.is_computed(value);
                return match is_deep {
                    true => Err((value, None)),
                    false => self.value(code, value, position.clone(), depth),
                };
            }
            Formula::Number(number) => Instruction::Number(number.to_bits()),
            Formula::Unary(function, x) => Instruction::Unary(*function, part(x)?),
            Formula::Binary(function, pair) => {
                Instruction::Binary(*function, [part(&pair[0])?, part(&pair[1])?])
            }
            Formula::Select(three) => {
                Instruction::Select([part(&three[0])?, part(&three[1])?, part(&three[2])?])
            }
        };
        self.push(code, instruction)
    }

    fn is_computed(&self, value: ValueId) -> bool {
        !self.stored[value] && matches!(self.forms[value], Some(Form::Computed(_)))
    }

    /// The operand that a view takes these elements from, and their position there.
    fn source(
        &self,
        value: ValueId,
        form: &Form,
        position: &Access,
        loops: &[usize],
    ) -> Followed<(ValueId, Access)> {
        let operands = &self.analysis.maker(value).ok_or(None)?.operands;
        let along = || coordinates(position, loops, &self.analysis.sizes(value));
        let within = |operand: ValueId, all: &[Access]| {
            (operand, combine(0, loops, all.iter().zip(strides(&self.analysis.sizes(operand)))))
        };
        Ok(match form {
            Form::Same => (operands[0], position.clone()),
            Form::Strided(start, steps) if steps.iter().all(|&it| it == 0) => {
                (operands[0], still(*start, loops))
            }
            Form::Strided(start, steps) => {
                (operands[0], combine(*start, loops, along()?.iter().zip(steps.iter().copied())))
            }
            Form::Listed(starts, kept) => {
                let sizes =
                    Vec::from_iter([starts.len()].into_iter().chain(kept.iter().map(|it| it.0)));
                let mut all = coordinates(position, loops, &sizes)?;
                all[0] = index::look_up(&all[0], loops, starts)?;
                let steps = [1].into_iter().chain(kept.iter().map(|it| it.1));
                (operands[0], combine(0, loops, all.iter().zip(steps)))
            }
            &Form::Concat(axis) => {
                let (mut all, mut rest) = (along()?, operands.iter());
                loop {
                    let operand = *rest.next().ok_or(None)?;
                    let size = self.analysis.sizes(operand)[axis] as i64;
                    if all[axis].start < size {
                        confine(&all[axis], loops, [0, size])?;
                        break within(operand, &all);
                    }
                    all[axis].start -= size;
                }
            }
            Form::Padded(low) => {
                let (mut all, sizes) = (along()?, self.analysis.sizes(operands[0]));
                for ((coordinate, low), size) in all.iter_mut().zip(low).zip(sizes) {
                    coordinate.start -= low;
                    let (first, end) = (0, size as i64);
                    let part = match coordinate.start {
                        ..0 => [i64::MIN, first],
                        start if start >= end => [end, i64::MAX],
                        _ => [first, end],
                    };
                    confine(coordinate, loops, part)?;
                    if part != [first, end] {
                        return Ok((operands[1], still(0, loops)));
                    }
                }
                within(operands[0], &all)
            }
            Form::Computed(_) | Form::Folded(..) | Form::Taken(..) => return Err(None),
        })
    }
}
