//! Attention, fused with the cache update and the rotations before it. Operands are read through strides.

use zmlc_kernel_abi::{
    AttentionCall, AttentionLayout, Call, MaskCall, StepCall, StepOptions, UpdateCall, WriteLayout,
};
use zmlc_runtime::DType;

use crate::{
    ir::{Composite, Node, Scoring, ValueId},
    passes::fusing::{
        analysis::Analysis,
        operands::{View, float},
        rewrite::Patch,
    },
};

/// `value` where it lies if `strides` can describe that, and else as XLA will lay it out.
fn strided<T>(
    analysis: &Analysis<'_>,
    value: ValueId,
    widening: bool,
    strides: impl Fn(&View) -> Option<T>,
) -> Option<(View, T)> {
    let views = [analysis.view(value, widening), View::whole(value, analysis.shape(value))];
    views.into_iter().find_map(|view| strides(&view).map(|strides| (view, strides)))
}

pub(super) fn attend(
    analysis: &Analysis<'_>,
    patch: &mut Patch<'_>,
    node: &Node,
    may_narrow: bool,
) -> Option<()> {
    let (
        &Composite::Attention { scale, cap: None, window, heads_inside },
        &[q, k, v, ref rest @ ..],
    ) = node.composite()?
    else {
        return None;
    };
    let (starts, masks) = rest.split_at(usize::from(window.is_some()));
    // All have the axes [batch..., heads, positions, features or keys].
    let heads = analysis.shape(q).rank() - 3;
    let outer = |view: &View| {
        let [batch, head, position] =
            [0..heads, heads..heads + 1, heads + 1..heads + 2].map(|axes| view.stride(axes));
        Some([batch?, head?, position?])
    };
    let rows = |view: &View| outer(view).filter(|_| view.is_dense_from(heads + 2));
    let narrow =
        |view: &View| rows(view).filter(|_| view.dtype == analysis.shape(view.base).dtype());
    let cached = [k, v];
    // One product often makes all three, side by side.
    let together = [q, k, v].map(|value| analysis.part(value, false));
    let is_together = together.iter().all(|it| {
        it.base == together[0].base
            && it.dtype == DType::F32
            && !analysis.is_fixed(it.base)
            && narrow(it).is_some()
    });
    let [q, k, v] = match together {
        [q, k, v] if is_together => [q, k, v].map(|it| narrow(&it).map(|strides| (it, strides))),
        _ => [
            strided(analysis, q, false, narrow),
            strided(analysis, k, true, rows),
            strided(analysis, v, true, rows),
        ],
    };
    let ((q, q_strides), (k, k_strides), (v, v_strides)) = (q?, k?, v?);

    let mut operands = Vec::new();
    for &start in starts {
        let base = analysis.view(start, false).base;
        operands.push(if analysis.shape(base).len() == 1 { base } else { start });
    }
    let mask = match *masks {
        [] => None,
        [mask] => {
            let all = |view: &View| {
                let [batch, head, query] =
                    outer(view).filter(|_| view.dtype == analysis.shape(view.base).dtype())?;
                Some([batch, head, query, view.stride(heads + 2..heads + 3)?])
            };
            let (mask, strides) = strided(analysis, mask, false, all)?;
            let added = mask.dtype != DType::Bool;
            operands.push(if added { patch.operand_as(mask.base, DType::F32) } else { mask.base });
            Some(MaskCall { added, strides })
        }
        _ => return None,
    };
    let layout = AttentionLayout {
        queries: [q.sizes[..heads].iter().product(), q.sizes[heads], q.sizes[heads + 1]],
        keys: [k.sizes[heads], k.sizes[heads + 1]],
        widths: [k.sizes[heads + 2], v.sizes[heads + 2]],
        strides: [q_strides, k_strides, v_strides],
        heads_inside,
    };
    let (keys, values, scale) = (float(k.dtype)?, float(v.dtype)?, f32::from_bits(scale));
    let result = patch.result_as(node.results[0], DType::F32);
    let mut call =
        Box::new(AttentionCall { layout, keys, values, update: None, scale, window, mask });
    let queries = patch.operand_as(q.base, DType::F32);
    let others = [&[queries], &operands[..]].concat();
    let acyclic = |[keys, values]: &[Write; 2]| {
        let writes = [keys, values].map(|write| [write.start, write.new, write.cache]);
        let read = [writes.as_flattened(), &[q.base], starts, masks].concat();
        patch.join(&[node.results[0], k.base, v.base], &read)
    };
    let Some([keys, values]) = updates(analysis, node, cached, [k.base, v.base], &others)
        .filter(|_| !is_together)
        .filter(acyclic)
    else {
        patch.call(
            if may_narrow && window.is_none() {
                Call::NarrowAttention(call)
            } else {
                Call::Attention(call)
            },
            &[&[queries, k.base, v.base], &operands[..]].concat(),
            &[result],
        );
        let end = analysis.shape(q.base).byte_size();
        patch.narrow([q, k, v].map(|it| (it.start > 0).then(|| it.start * size_of::<f32>()..end)));
        return Some(());
    };

    let [(q_rope, queries), (k_rope, new_keys)] =
        [queries, keys.new].map(|rows| analysis.unrotated(rows));
    call.update =
        Some(UpdateCall { ropes: [q_rope, k_rope], writes: [keys.layout, values.layout] });
    let operands =
        [&queries, &[keys.start][..], &new_keys, &[values.start, values.new], &operands].concat();
    let rotated = [q_rope.and(Some(q.base)), k_rope.and(Some(keys.new))];
    let room: usize = rotated.into_iter().flatten().map(|rows| analysis.shape(rows).len()).sum();
    let results: Vec<_> =
        [result, k.base, v.base].into_iter().chain((room > 0).then(|| patch.room(room))).collect();
    patch.fused(
        (Vec::new(), Call::Attention(call)),
        &operands,
        &results,
        &[(1, keys.cache), (2, values.cache)],
    );
    [k.base, v.base].into_iter().for_each(|cache| patch.absorb(analysis.position(cache)));
    Some(())
}

/// A decoder's step, with the stores that it attends to.
pub(super) fn step(analysis: &Analysis<'_>, patch: &mut Patch<'_>, node: &Node) -> Option<()> {
    let (&Composite::Step { layout, cache, scoring }, &[queries, keys, values, ref rest @ ..]) =
        node.composite()?
    else {
        return None;
    };
    let Scoring { scale, cap, window, stores, has_sinks, is_mutual } = scoring;
    let written = &[keys, values][..stores.into()];
    let (new, old): (Vec<_>, Vec<_>) =
        written.iter().map(|&it| analysis.stored(it)).collect::<Option<_>>()?;
    let (mut results, rows) =
        ([&node.results, written].concat(), if stores == 0 { vec![keys, values] } else { new });
    ((stores < 2 || keys != values)
        && patch.join(&results, &[&[queries], &rows[..], &old, rest].concat()))
    .then_some(())?;

    let [(q_rope, q), (k_rope, k)] = [queries, rows[0]].map(|rows| analysis.unrotated(rows));
    let rotated = [q_rope.and(Some(queries)), k_rope.and(Some(rows[0]))];
    let room: usize = rotated.into_iter().flatten().map(|rows| analysis.shape(rows).len()).sum();
    results.extend((room > 0).then(|| patch.room(room)));
    let (cache, ropes, scale, cap) =
        (float(cache)?, [q_rope, k_rope], f32::from_bits(scale), cap.map(f32::from_bits));
    let call = Box::new(StepCall { layout, cache, ropes, scale, window });
    let call = match cap {
        _ if stores < 2 || has_sinks || is_mutual => {
            Call::WiderStep(call, StepOptions { cap, stores, has_sinks, is_mutual })
        }
        Some(cap) => Call::CappedStep(call, cap),
        None => Call::Step(call),
    };
    patch.fused(
        (Vec::new(), call),
        &[&q, &k, &rows[1..], rest].concat(),
        &results,
        &Vec::from_iter((1..).zip(old)),
    );
    written.iter().for_each(|&cache| patch.absorb(analysis.position(cache)));
    Some(())
}

/// The updates that make the `caches`, if nothing needs them before `attention`, which sees them as `seen`.
fn updates(
    analysis: &Analysis<'_>,
    attention: &Node,
    seen: [ValueId; 2],
    caches: [ValueId; 2],
    other_operands: &[ValueId],
) -> Option<[Write; 2]> {
    let end = analysis.position(attention.results[0])?;
    for (mut value, cache) in seen.into_iter().zip(caches) {
        let views = usize::from(value != cache);
        while value != cache {
            value = analysis.maker(value).filter(|_| analysis.uses(value) == 1)?.operands[0];
        }
        (analysis.uses_before(cache, end) == views).then_some(())?;
    }
    let [keys, values] = [Write::of(analysis, caches[0])?, Write::of(analysis, caches[1])?];
    let written = [keys.cache, values.cache, caches[0], caches[1]];
    let read = [keys.new, values.new].into_iter().chain(other_operands.iter().copied());
    let mut all_read = read.clone().flat_map(|rows| analysis.unrotated(rows).1).chain(read);
    let apart = keys.cache != values.cache && !all_read.any(|value| written.contains(&value));
    apart.then_some([keys, values])
}

/// A cache update, as the kernel takes it.
pub(super) struct Write {
    pub layout: WriteLayout,
    pub start: ValueId,
    pub new: ValueId,
    pub cache: ValueId,
}

impl Write {
    /// The update that makes `value`.
    pub fn of(analysis: &Analysis<'_>, value: ValueId) -> Option<Write> {
        let (&Composite::Write { axis }, &[start, new, cache]) =
            analysis.maker(value)?.composite()?
        else {
            return None;
        };
        let inner = axis.saturating_sub(1);
        let (new, strides) = strided(analysis, new, false, |view| {
            let [outer, inner, position] =
                [0..inner, inner..axis, axis..axis + 1].map(|axes| view.stride(axes));
            view.is_dense_from(axis + 1).then_some([outer?, inner?, position?])
        })?;
        let (size, product) = (new.dtype.size(), |sizes: &[usize]| sizes.iter().product::<usize>());
        let layout = WriteLayout {
            lanes: [product(&new.sizes[..inner]), product(&new.sizes[inner..axis])],
            capacity: analysis.shape(cache).dims()[axis].size(),
            len: new.sizes[axis],
            row: product(&new.sizes[axis + 1..]) * size,
            strides: strides.map(|stride| stride * size),
        };
        // The kernel cannot read the cache while it writes there.
        (new.base != cache).then_some(Write { layout, start, new: new.base, cache })
    }
}
