//! Serving the kernel calls of CPU programs.

mod integer;
mod operands;
mod sized;
mod workspace;

use std::{
    collections::BTreeMap,
    sync::{Arc, PoisonError, RwLock},
};
use zmlc_kernels::Trees;

use xxhash_rust::xxh3::xxh3_128;
use zmlc_ffi::internal::{KernelHost, KernelOutput};
use zmlc_kernel_abi::{
    AttentionCall, BranchCall, Call, Description, Feeder, LinkedInput, NormCall, Stateful,
    StepCall, StepOptions, UpdateCall, ZeroPoints,
};
use zmlc_kernels::{
    Attention, Blocks, Branch, Caches, Causal, Cpu, Floats, Image, Isa, LookUp, Mask, Misfit, Out,
    Recurrence, RopeLayout, Scoring, Sequences, Slots, Stage,
};

use self::operands::{Operands, bytes, cast, floats, updated};
pub(crate) use self::workspace::Workspaces;
use crate::{Error, platform::select};

const OUTPUTS: Misfit = Misfit("list of outputs");

/// The kernels and threads of one platform, within `ZMLC_KERNEL_ISA`.
pub(crate) fn cpu(threads: usize) -> crate::Result<Arc<Cpu>> {
    let name = "ZMLC_KERNEL_ISA";
    let limit = select::variable(name).map_or(Ok(Isa::BEST), |value| {
        let named = Isa::ALL.into_iter().find(|isa| isa.name().eq_ignore_ascii_case(value.trim()));
        let expected = format!("one of {}", Isa::ALL.map(Isa::name).join(", "));
        named.ok_or(Error::Setting { name, value, expected })
    })?;
    Ok(Arc::new(Cpu::new(limit, threads)))
}

/// Serves one program.
pub(crate) struct Kernels {
    cpu: Arc<Cpu>,
    workspaces: Arc<Workspaces>,
    /// By the hash of their bytes. Decoding one takes as long as a small product.
    decoded: RwLock<BTreeMap<u128, Description>>,
}

impl KernelHost for Kernels {
    fn run(&self, inputs: &[&[u8]], outputs: &mut [KernelOutput<'_>]) -> Result<(), String> {
        let bytes = inputs.first().copied().unwrap_or_default();
        let key = xxh3_128(bytes);
        loop {
            if let Some(known) =
                self.decoded.read().unwrap_or_else(PoisonError::into_inner).get(&key)
            {
                let serve = |inputs: &[&[u8]], outputs: &mut [KernelOutput<'_>]| {
                    self.serve(known, inputs, outputs)
                        .map_err(|misfit| format!("{known}: {misfit}"))
                };
                return match &known.staging {
                    None => serve(inputs, outputs),
                    Some(staging) => self.workspaces.run(staging, (inputs, outputs), serve),
                };
            }
            let fresh = Description::decode(bytes).ok_or("its description is unreadable")?;
            self.decoded.write().unwrap_or_else(PoisonError::into_inner).insert(key, fresh);
        }
    }

    fn name(&self, inputs: &[&[u8]]) -> String {
        let description = inputs.first().and_then(|bytes| Description::decode(bytes));
        description.map_or_else(|| "an unknown kernel".to_owned(), |known| known.to_string())
    }
}

impl Kernels {
    pub fn new(cpu: &Arc<Cpu>, workspaces: Arc<Workspaces>) -> Kernels {
        Kernels { cpu: cpu.clone(), workspaces, decoded: RwLock::default() }
    }

    fn serve(
        &self,
        description @ Description { feeders, call, .. }: &Description,
        inputs: &[&[u8]],
        outputs: &mut [KernelOutput<'_>],
    ) -> Result<(), Misfit> {
        let (cpu, mut given) = (&self.cpu, Operands::new(inputs, description));
        match (call, outputs) {
            (Call::Project { norm, branches }, outputs) if feeders.is_empty() => {
                self.project(norm, branches, given.slice()?, given, outputs)
            }
            (Call::Project { norm, branches }, [outputs @ .., room]) => {
                let input = self.feed(feeders, &mut given, floats(room)?)?;
                self.project(norm, branches, input.values()?, given, outputs)
            }
            (Call::Norm(norm), [out]) => {
                let input = given.slice()?;
                cpu.normalize(&given.norm(norm)?, input, floats(out)?)
            }
            (Call::Attention(attention) | Call::NarrowAttention(attention), [out, more @ ..]) => {
                self.attend((attention, matches!(call, Call::NarrowAttention(_))), given, out, more)
            }
            (
                Call::Step(step) | Call::CappedStep(step, _) | Call::WiderStep(step, _),
                [out, more @ ..],
            ) => {
                let plain =
                    StepOptions { cap: None, stores: 2, has_sinks: false, is_mutual: false };
                let options = match *call {
                    Call::WiderStep(_, options) => options,
                    Call::CappedStep(_, cap) => StepOptions { cap: Some(cap), ..plain },
                    _ => plain,
                };
                self.step(step, options, given, out, more)
            }
            (&Call::Stateful(call), [out, states]) => {
                let count = if let Stateful::Conv { .. } = call.layer { 2 } else { 3 };
                let operands = (0..count).map(|_| given.slice()).collect::<Result<Vec<_>, _>>()?;
                let slots =
                    Slots { starts: given.slice()?, counts: given.slice()?, slots: given.slice()? };
                let states = bytemuck::try_cast_slice_mut(updated(states)?)
                    .map_err(|_| Misfit("alignment"))?;
                cpu.carry(call, (&operands, slots), states, floats(out)?)
            }
            (Call::Rope(layout), [out]) => {
                cpu.rotate(layout, given.slice()?, [given.slice()?, given.slice()?], floats(out)?)
            }
            (Call::LookUp(table), [out]) => {
                let ids = given.slice()?;
                cpu.look_up(&[LookUp::new(given.matrix(table)?, ids, floats(out)?)])
            }
            (Call::LookUps(calls), outputs) if calls.len() == outputs.len() => {
                let all =
                    calls.iter().zip(outputs).map(|(call, out)| given.look_up(call, floats(out)?));
                cpu.look_up(&all.collect::<Result<Vec<_>, _>>()?)
            }
            (Call::Write(layout), [cache]) => {
                cpu.write_rows(layout, given.index()?, given.bytes()?, updated(cache)?)
            }
            (Call::Dot(layout), [out]) => {
                let operands = [given.floats(layout.floats[0])?, given.floats(layout.floats[1])?];
                cpu.dot(layout, operands, floats(out)?)
            }
            (Call::Pack(call), [out]) => {
                let filter = given.floats(call.float)?;
                cpu.pack(
                    call,
                    filter,
                    call.scaled.then(|| given.slice()).transpose()?,
                    floats(out)?,
                )
            }
            (Call::Conv(call), [out]) => {
                let (input, Stage { layout, weights, finish }) =
                    (given.slice()?, given.stage(call)?);
                cpu.convolve(&layout, input, weights, finish, floats(out)?)
            }
            (Call::Convs(calls), [out]) => {
                let input = given.slice()?;
                let stages: Result<Vec<_>, _> =
                    calls.iter().map(|call| given.stage(call)).collect();
                cpu.convolve_chain(&stages?, input, floats(out)?)
            }
            (Call::Linked(call), [out]) => {
                let operands;
                let image = match &call.input {
                    LinkedInput::Wide => Image::Wide(given.slice()?),
                    LinkedInput::Narrow => Image::Narrow(given.slice()?),
                    LinkedInput::Mapped(map) => {
                        operands = given.elements(map)?;
                        Image::Mapped(map, &operands)
                    }
                };
                cpu.convolve_linked(&given.stage(&call.conv)?, image, call.narrows, floats(out)?)
            }
            (Call::Pool(layout), [out]) => cpu.pool(layout, given.slice()?, floats(out)?),
            (Call::PackIntegers(matrices), [out]) => {
                cpu.pack_integers(matrices, given.bytes()?, floats(out)?)
            }
            (Call::Integer(call), outputs) => integer::multiply(cpu, call, given, outputs),
            (Call::Bytes(call), [out]) => integer::slide(cpu, call, given, out),
            (Call::Map(map) | Call::MapToBytes(map), [out]) => {
                let operands = &given.elements(map)?;
                match call {
                    Call::Map(_) => cpu.map(map, operands, floats(out)?),
                    _ => cpu.map_to_bytes(map, operands, bytes(out)),
                }
            }
            (&Call::Recurrent(call), [out]) => {
                let [inputs, weights, bias, hidden] = [(); 4].map(|()| given.slice());
                let memory = if call.cell.memories() > 0 { given.slice()? } else { &[] };
                let (inputs, weights, bias, hidden) = (inputs?, weights?, bias?, hidden?);
                cpu.recur(&Recurrence { call, inputs, weights, bias, hidden, memory }, floats(out)?)
            }
            (Call::Range, outputs @ [_, _]) => {
                for (out, value) in outputs.iter_mut().zip(cpu.range(given.slice()?)) {
                    floats(out)?.zeroed().fill(value);
                }
                Ok(())
            }
            (&Call::Widen(byte), [out]) => cpu.widen(byte, given.bytes()?, floats(out)?),
            (&Call::Blocks(call), [out]) => {
                let (input, codes, scales) =
                    (given.slice()?, given.bytes()?, given.floats(call.scales)?);
                let zeros = if call.zeros == ZeroPoints::Middle { &[] } else { given.bytes()? };
                cpu.multiply_blocks(input, &Blocks { call, codes, scales, zeros }, floats(out)?)
            }
            (Call::Sized(call), outputs) => self.serve_sized((description, call), inputs, outputs),
            (Call::Copy(call), [out]) => sized::copy(call, given.bytes()?, out),
            (Call::Positions, [out]) => {
                let flags = given.bytes()?.iter().zip(0..);
                sized::list(&Vec::from_iter(flags.filter(|it| *it.0 != 0).map(|it| it.1)), out)
            }
            (&Call::Largest(sizes), [out]) => {
                sized::items(&zmlc_kernels::largest(sizes, given.slice()?)?, 0, out)
            }
            (&Call::Suppress(sizes), [out]) => {
                let (boxes, overlap) = ((given.slice()?, given.slice()?), given.scalar()?);
                sized::list(
                    &cpu.suppress(sizes, boxes, overlap, given.index()?.max(0) as usize)?,
                    out,
                )
            }
            (&Call::Trees(call), [out]) => {
                let (rows, trees, links) = (given.slice()?, given.slice()?, given.slice()?);
                cpu.sum_trees(
                    &Trees {
                        call,
                        trees,
                        links,
                        thresholds: given.slice()?,
                        values: given.slice()?,
                    },
                    rows,
                    floats(out)?,
                )
            }
            _ => Err(OUTPUTS),
        }
    }

    /// Runs a chain of products in the two halves of `room`, and gives the last result.
    fn feed<'a>(
        &self,
        feeders: &[Feeder],
        given: &mut Operands<'a>,
        room: Out<'a>,
    ) -> Result<Out<'a>, Misfit> {
        let [mut from, mut to] = room.halves();
        let (first, mut tokens) = (given.slice()?, 1usize);
        for (index, Feeder { norm, branch }) in feeders.iter().enumerate() {
            let input = if index == 0 { first } else { from.values()? };
            let [rows, columns] = branch.affine.matrix.sizes;
            // Only a reshape between two products changes the count, and dividing is slow.
            if tokens.saturating_mul(columns) != input.len() {
                tokens = input.len() / columns.max(1);
            }
            let norm = norm.as_ref().map(|norm| given.norm(norm)).transpose()?;
            let mut work = [given.branch(branch, to.resized(tokens.saturating_mul(rows))?)?];
            self.cpu.project(input, norm.as_ref(), &mut work)?;
            let [done] = work;
            (from, to) = (done.into_output(), from);
        }
        Ok(from)
    }

    fn project(
        &self,
        norm: &Option<NormCall>,
        branches: &[BranchCall],
        input: &[f32],
        mut given: Operands<'_>,
        outputs: &mut [KernelOutput<'_>],
    ) -> Result<(), Misfit> {
        let norm = norm.as_ref().map(|norm| given.norm(norm)).transpose()?;
        let run = |work: &mut [Branch<'_>]| self.cpu.project(input, norm.as_ref(), work);
        match (branches, outputs) {
            ([a], [x]) => run(&mut [given.branch(a, floats(x)?)?]),
            ([a, b], [x, y]) => {
                run(&mut [given.branch(a, floats(x)?)?, given.branch(b, floats(y)?)?])
            }
            ([a, b, c], [x, y, z]) => run(&mut [
                given.branch(a, floats(x)?)?,
                given.branch(b, floats(y)?)?,
                given.branch(c, floats(z)?)?,
            ]),
            _ => Err(OUTPUTS),
        }
    }

    fn attend<'a>(
        &self,
        (call, may_narrow): (&AttentionCall, bool),
        mut given: Operands<'a>,
        out: &mut KernelOutput<'_>,
        more: &'a mut [KernelOutput<'_>],
    ) -> Result<(), Misfit> {
        let &AttentionCall { layout, scale, window, mask, .. } = call;
        let (cpu, mut queries) = (&self.cpu, given.bytes()?);
        let (keys, values) = match (&call.update, more) {
            (None, []) => (given.bytes()?, given.bytes()?),
            (Some(UpdateCall { ropes, writes }), [keys, values, room @ ..]) => {
                let (keys, values) = (updated(keys)?, updated(values)?);
                let mut room = zeroed(room)?;
                queries = self.rotated(&ropes[0], queries, &mut given, &mut room)?;
                let (start, new) = (given.index()?, given.bytes()?);
                let new = self.rotated(&ropes[1], new, &mut given, &mut room)?;
                cpu.write_rows(&writes[0], start, new, keys)?;
                cpu.write_rows(&writes[1], given.index()?, given.bytes()?, values)?;
                (&*keys, &*values)
            }
            _ => return Err(OUTPUTS),
        };
        let (keys, values) = (Floats::new(call.keys, keys)?, Floats::new(call.values, values)?);
        let causal =
            window.map(|window| Ok(Causal { starts: given.slice()?, window })).transpose()?;
        let mask = match mask {
            Some(mask) if mask.added => Some(Mask::Added(given.slice()?, mask.strides)),
            Some(mask) => Some(Mask::Visible(given.bytes()?, mask.strides)),
            None => None,
        };
        let queries = cast(queries)?;
        cpu.attend(
            &Attention { layout, queries, keys, values, scale, causal, mask, may_narrow },
            floats(out)?,
        )
    }

    fn step<'a>(
        &self,
        &StepCall { ref layout, cache, ref ropes, scale, window }: &StepCall,
        StepOptions { cap, stores, has_sinks, is_mutual }: StepOptions,
        mut given: Operands<'a>,
        out: &mut KernelOutput<'_>,
        more: &'a mut [KernelOutput<'_>],
    ) -> Result<(), Misfit> {
        let (written, room) = more.split_at_mut_checked(stores.into()).ok_or(OUTPUTS)?;
        let mut room = zeroed(room)?;
        let queries = self.rotated(&ropes[0], given.bytes()?, &mut given, &mut room)?;
        let new_keys = self.rotated(&ropes[1], given.bytes()?, &mut given, &mut room)?;
        let caches = match written {
            [keys, values] => Caches::Both([
                (cast(new_keys)?, updated(keys)?),
                (given.slice()?, updated(values)?),
            ]),
            [latents] => Caches::Latent((cast(new_keys)?, updated(latents)?)),
            _ => Caches::Stored([new_keys, given.bytes()?]),
        };
        let mut sequences = Sequences { starts: given.slice()?, counts: &[], pages: &[] };
        if layout.page.is_some() {
            (sequences.counts, sequences.pages) = (given.slice()?, given.slice()?);
        }
        let sinks = if has_sinks { given.slice()? } else { &[] };
        let scoring = Scoring { scale, cap, window, sinks, is_mutual };
        self.cpu.step((layout, cache), cast(queries)?, (sequences, scoring), caches, floats(out)?)
    }

    /// `rows`, or their rotation by the next two operands, which takes the start of `room`.
    fn rotated<'a>(
        &self,
        rope: &Option<RopeLayout>,
        rows: &'a [u8],
        given: &mut Operands<'a>,
        room: &mut &'a mut [f32],
    ) -> Result<&'a [u8], Misfit> {
        let Some(layout) = rope else { return Ok(rows) };
        let out = room.split_off_mut(..rows.len() / 4).ok_or(OUTPUTS)?;
        self.cpu.rotate(layout, cast(rows)?, [given.slice()?, given.slice()?], &mut *out)?;
        Ok(bytemuck::cast_slice(out))
    }
}

/// The first of these outputs, if there is one.
fn zeroed<'a>(outputs: &'a mut [KernelOutput<'_>]) -> Result<&'a mut [f32], Misfit> {
    Ok(outputs.first_mut().map(floats).transpose()?.map(Out::zeroed).unwrap_or_default())
}
