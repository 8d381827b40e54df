//! Giving attention to the kernel that stores no scores. It reads its operands where they lie.

use zmlc_kernel_abi::{Float, StepLayout};
use zmlc_runtime::{DType, Shape, shape};

use super::{
    LARGEST,
    flash::{CHUNK, Flash, Order, Place, TILE},
    launch::launch,
    trial::Variant,
};
use crate::{
    Tensor,
    gpu::{
        attention::{Scoring, may_round},
        ragged::Tiles,
        replace::Replacement,
    },
    ir::{Composite, Node, Op, ValueId},
    nn::Step,
    passes::fusing::{
        analysis::Analysis,
        operands::{View, dtype, float},
    },
};

pub(super) fn find(analysis: &Analysis<'_>, node: &Node) -> Option<Replacement> {
    match *node.composite()?.0 {
        Composite::Step { layout, cache, scoring: how } if !how.is_mutual => step(
            analysis,
            node,
            (layout, cache),
            Scoring::of(how.scale, how.cap),
            (how.window as usize, how.has_sinks),
        ),
        Composite::Attention { scale, cap, window, heads_inside } => {
            plain(analysis, node, Scoring::of(scale, cap), window, heads_inside)
        }
        _ => None,
    }
}

fn step(
    analysis: &Analysis<'_>,
    node: &Node,
    (layout, cache): (StepLayout, DType),
    Scoring { scale, cap, .. }: Scoring,
    (window, has_sinks): (usize, bool),
) -> Option<Replacement> {
    let (StepLayout { tokens, heads: [heads, shared], width, cells, page }, inputs) =
        (layout, node.composite()?.1.to_vec());
    let (widths, sizes) = ([width, analysis.sizes(inputs[2])[2]], [heads / shared, TILE]);
    let (is_fp8, narrow) = (cache == DType::F8E4M3FN, float(cache).unwrap_or(Float::F16));
    let order = page.map_or(Order::Causal { window }, |page| {
        let table = analysis.sizes(inputs[5]);
        Order::Paged {
            window,
            tiles: Tiles::most_of_step([tokens, table[0]], sizes),
            page,
            row: table[1],
        }
    });
    let place = |strides| Place { start: 0, strides };
    let [keys, values] =
        widths.map(|width| width * cache.size()).map(|row| place([0, cells * row, row]));
    let flash = Flash {
        queries: [1, heads, tokens],
        keys: [shared, cells],
        widths,
        float: narrow,
        is_fp8,
        places: [place([0, width, heads * width].map(|it| it * narrow.size())), keys, values],
        order,
        scale,
        cap,
        masks: Vec::new(),
        has_sinks,
        result: wanted(analysis, node.results[0])?,
        heads_inside: true,
    };
    suits(&flash).then_some(())?;
    Replacement::new(inputs, move |given| {
        let mut operands = vec![given[0].convert(dtype(narrow)), given[1], given[2], given[3]];
        if let Some(page) = page {
            let (tiles, offsets) =
                Tiles::of_step(&Step::paged(tokens, given[3], given[4], given[5], page), sizes);
            operands.splice(3.., [tiles.table(offsets), given[5]]);
        }
        operands.extend(given.last().filter(|_| has_sinks));
        run(&flash, &operands)
    })
}

fn plain(
    analysis: &Analysis<'_>,
    node: &Node,
    Scoring { scale, cap, .. }: Scoring,
    window: Option<u32>,
    heads_inside: bool,
) -> Option<Replacement> {
    let (_, given @ &[q, k, v, ..]) = node.composite()? else { return None };
    let (starts, masks) = given[3..].split_at(usize::from(window.is_some()));
    // All have the axes [batch..., heads, positions, features or keys].
    let heads = analysis.shape(q).rank() - 3;
    let strides = |view: &View| {
        let axes = [0..heads, heads..heads + 1, heads + 1..heads + 2, heads + 2..heads + 3];
        let [batch, head, position, last] = axes.map(|it| view.stride(it));
        Some([batch?, head?, position?, last?].map(|it| it * view.dtype.size()))
    };
    let whole = |value: ValueId| View::whole(value, analysis.shape(value));
    // Those that were all widened are read as they were.
    let widens =
        [k, v].iter().all(|&it| analysis.part(it, true).dtype == analysis.part(q, true).dtype);
    let rows = |view: View| {
        let ([batch, head, position, _], start) = (strides(&view)?, view.start * view.dtype.size());
        let is_aligned = [start, batch, head, position].iter().all(|it| it.is_multiple_of(CHUNK));
        (is_aligned && view.is_dense_from(heads + 2) && start < LARGEST)
            .then_some((view, Place { start, strides: [batch, head, position] }))
    };
    let all =
        |find: &dyn Fn(ValueId) -> Option<(View, Place)>| Some([find(q)?, find(k)?, find(v)?]);
    let narrow = widens.then(|| all(&|it| rows(analysis.part(it, true)))).flatten();
    let views =
        narrow.or_else(|| all(&|it| rows(analysis.part(it, false)).or_else(|| rows(whole(it)))))?;
    (views[0].0.dtype != DType::F32 || may_round(analysis)).then_some(())?;

    let mut inputs = Vec::from_iter(views.iter().map(|it| it.0.base).chain(starts.iter().copied()));
    let mut described = Vec::new();
    for &mask in masks {
        let (view, strides) = [analysis.view(mask, true), whole(mask)]
            .into_iter()
            .find_map(|it| strides(&it).map(|strides| (it, strides)))?;
        described.push((
            if view.dtype == DType::Bool { None } else { Some(float(view.dtype)?) },
            strides,
        ));
        inputs.push(view.base);
    }
    let [queries, keys, values] = views.each_ref().map(|it| &it.0.sizes);
    let flash = Flash {
        queries: [queries[..heads].iter().product(), queries[heads], queries[heads + 1]],
        keys: [keys[heads], keys[heads + 1]],
        widths: [keys[heads + 2], values[heads + 2]],
        float: float(views[0].0.dtype)?,
        is_fp8: false,
        places: views.each_ref().map(|it| it.1),
        order: window.map_or(Order::All, |window| Order::Causal { window: window as usize }),
        scale,
        cap,
        masks: described,
        has_sinks: false,
        result: wanted(analysis, node.results[0])?,
        heads_inside,
    };
    suits(&flash).then_some(())?;
    Replacement::new(inputs, move |given| run(&flash, given))
}

/// The format that it has, or the narrower one in which alone it is used.
fn wanted(analysis: &Analysis<'_>, mut value: ValueId) -> Option<Float> {
    let own = analysis.shape(value).dtype();
    while let Some((_, Node { op: Op::Reshape | Op::Convert, results, .. })) =
        analysis.only_user(value)
        && analysis.shape(value).dtype() == DType::F32
    {
        value = results[0];
    }
    float(analysis.shape(value).dtype()).or(float(own))
}

/// Counts of rows are computed in 32 bits, and so is each stride.
fn suits(flash: &Flash) -> bool {
    let strides =
        flash.places.iter().flat_map(|it| it.strides).chain(flash.masks.iter().flat_map(|it| it.1));
    let reach = if let Order::Paged { page, row, .. } = flash.order { page * row } else { 0 };
    let counts = [flash.queries.iter().product(), flash.keys[1], reach];
    flash.fits()
        && counts.iter().all(|&it| it <= LARGEST)
        && strides.max() <= Some(u32::MAX as usize)
}

fn run(flash: &Flash, operands: &[Tensor]) -> Tensor {
    let (rows, width) = (flash.queries.iter().product::<usize>(), flash.widths[1]);
    let result = Shape::new(dtype(flash.result), [rows, width]);
    let variant =
        Variant::Attention(if flash.is_fp8 { DType::F8E4M3FN } else { dtype(flash.float) });
    let kernel = flash.kernel(&variant.name());
    match flash.parts() {
        1 => launch(kernel, operands, result),
        parts => launch(
            flash.join(),
            &[launch(kernel, operands, shape![rows, parts, width + 2; f32])],
            result,
        ),
    }
}
