//! The programs with which `zmlc-text` runs a decoder.

use std::collections::{BTreeSet, HashSet};

use zmlc_compiler::{
    ArtifactBuilder, Error, Result, Sharding,
    nn::{KvCache, Step},
    prelude::*,
    runtime::{CompileOptions, MeantFor},
};
use zmlc_text::internal::SAMPLING_ENTRIES;

use super::{
    Decoder,
    caches::{Caches, PAGE},
    sampling,
};
use crate::{
    ModelOptions, TextAssets,
    options::{bucket_sizes, context_within, not_for},
};

/// `dtype` is the cache's. Gives the programs of `generate`.
pub(super) fn add<D: Decoder>(
    builder: &mut ArtifactBuilder,
    (model, dtype): (&D, DType),
    weights: &Weights,
    text: &TextAssets,
    options: &ModelOptions,
) -> Result<Vec<Program>> {
    not_for(&options.shapes.embeds.then_some(()), "embedding", "a decoder")?;
    let specs = model.caches();
    let context =
        context_within(options.shapes.context, Caches::most_cells(&specs), model.max_context())?;
    let mut chunks =
        bucket_sizes("lengths", options.shapes.lengths.as_deref(), &[16, 128], context)?;
    chunks.extend((!chunks.contains(&1)).then_some(1));
    let batches =
        |default| bucket_sizes("batch sizes", options.shapes.batches.as_deref(), default, 256);
    let usual = Buckets::new(batches(&[1, 2, 4, 8, 16])?, &chunks);
    let card_chunks = if options.shapes.lengths.is_some() { &chunks[..] } else { &[2048] };
    let on_a_card = Buckets::new(batches(&[1, 2, 4, 8, 16, 32, 64, 128, 256])?, card_chunks);
    let most = usual.largest()[0];
    let (caches, mut text) = (Caches::new(specs, dtype, context)?, text.clone());
    text.settings.original_context.take_if(|&mut original| context <= original);
    let has_long = text.settings.original_context.is_some();
    text.settings.rereads &= has_long;
    let devices = options.shapes.tensor_parallel.unwrap_or(1);
    let images = text.settings.images.clone();
    let (has_batches, has_shifts) =
        (most > 1 || images.is_some(), images.as_ref().is_some_and(|it| it.has_grid));
    // An image whose tokens all see each other is read in one call.
    let whole = images.as_ref().and_then(|it| it.whole).map(|it| it.min(context));
    let largest =
        |buckets: &Buckets| [buckets.largest()[0], buckets.largest()[1].max(whole.unwrap_or(0))];
    let finish = |program: Program, [inputs, later]: [&[&str]; 2], rows: &[usize]| {
        let more = has_long.then_some("long").into_iter().chain(later.iter().copied());
        let program = program
            .with_input_names(inputs.iter().copied().chain(more))?
            .with_output_names(["logits", "cache"])?;
        let logits = &program.signature().outputs()[0].shape;
        if logits.dtype() != DType::F32 || !logits.sizes().rev().skip(1).eq(rows.iter().copied()) {
            return Err(Error::Invalid(format!(
                "a decoder's logits must be f32, for the tokens that `Step::last` picks, but are {logits}"
            )));
        }
        match devices {
            1 => Ok(program),
            _ => program.sharded(&model.sharding(program.signature(), devices)?),
        }
    };

    let single = |&chunk: &usize| {
        let forward = |model: &D, (ids, start, len, arrays, long): (_, _, _, _, Option<Tensor>)| {
            let step = long.into_iter().fold(Step::single(chunk, start, len), Step::long);
            model.forward(ids, &step, caches.described(arrays, &[]))
        };
        let one = || shape![; i32];
        let inputs = (
            shape![s = chunk; i32],
            one(),
            one(),
            donated(caches.whole(context)),
            has_long.then(one),
        );
        finish(trace(model, forward, inputs)?, [&["ids", "start", "len", "cache"], &[]], &[])
    };
    let singles: Vec<Program> = chunks.iter().map(single).collect::<Result<_>>()?;
    let vocabulary = singles[0].signature().outputs()[0].shape.dim(-1)?;
    if let Some(token) = images.as_ref().map(|it| it.token).filter(|&it| it as usize >= vocabulary)
    {
        return Err(Error::Invalid(format!(
            "the model's `image_token_id` is {token}, which is outside its vocabulary of {vocabulary}"
        )));
    }

    let batched = |[tokens, b]: [usize; 2],
                   (largest, features): ([usize; 2], Option<usize>),
                   (size, meant_for): (usize, MeantFor)| {
        let forward =
            |model: &D,
             (ids, starts, counts, pages, arrays, long, tables, shifts, image): Batch| {
                let step = long
                    .into_iter()
                    .fold(Step::paged(tokens, starts, counts, pages, PAGE), Step::long);
                let step = shifts.into_iter().fold(step, Step::shifted);
                let step = image.into_iter().fold(step, |step, [features, is_image, at]| {
                    step.with_image(features, is_image, at)
                });
                model.forward(ids, &step, caches.described(arrays, &tables))
            };
        let cells = |kind| Caches::count(kind, size, largest);
        let (each, row) = (|| shape![b = b; i32], context.min(caches.longest(size)).div_ceil(PAGE));
        let (pages, tables) = (shape![b = b, page = row; i32], caches.tables(b, row));
        let later =
            [("tables", !tables.is_empty()), ("shifts", has_shifts), ("image", features.is_some())];
        let later = Vec::from_iter(later.into_iter().filter(|it| it.1).map(|it| it.0));
        let image = features.map(|d| {
            [
                shape![s = tokens, d = d; f32],
                shape![s = tokens; bool],
                shape![s = tokens, axis = 3; i32],
            ]
        });
        let inputs = (
            shape![s = tokens; i32],
            each(),
            each(),
            pages,
            donated(caches.placeholders(cells)),
            has_long.then(each),
            tables,
            has_shifts.then(each),
            image,
        );
        let program = trace(model, forward, inputs)?
            .with_options(CompileOptions::default().meant_for(meant_for));
        finish(program, [&["ids", "starts", "counts", "pages", "cache"], &later], &[b])
    };
    let limits = |buckets: &Buckets| [context, largest(buckets)[0], largest(buckets)[1]];
    let (sizes, mut card_sizes) = match options.shapes.cache_tokens {
        Some(tokens) => {
            (vec![(caches.given_size(tokens, has_batches)?, MeantFor::All)], Vec::new())
        }
        None => (caches.sizes(limits(&usual), devices == 1 && dtype.bits() > 8), Vec::new()),
    };
    let held = singles[0].signature().weights().map(|it| it.shape.byte_size() as u64).sum::<u64>();
    for memory in builder.device_memories() {
        // A plugin takes three quarters of a card, and a loader gives the cache a little more than this of what the weights leave.
        let free = (memory / 4 * 3 * devices as u64).saturating_sub(held) / 4 * 3;
        card_sizes.extend(match options.shapes.cache_tokens {
            Some(_) => vec![sizes[0].0],
            None => caches.card_sizes(limits(&on_a_card), free),
        });
    }
    let card_sizes =
        card_sizes.into_iter().map(|size| (&on_a_card, (size, MeantFor::Accelerators)));
    let ([mut programs, mut seeing], mut known) = ([Vec::new(), Vec::new()], HashSet::new());
    for (buckets, size) in
        sizes.into_iter().map(|it| (&usual, it)).chain(card_sizes).filter(|_| has_batches)
    {
        let for_image =
            images.iter().map(|it| ([whole.unwrap_or(buckets.largest()[1]), 1], Some(it.features)));
        for (bucket, features) in buckets.0.iter().map(|&it| (it, None)).chain(for_image) {
            let program = batched(bucket, (largest(buckets), features), size)?;
            let inputs = Vec::from_iter(program.signature().inputs().map(|it| it.shape.clone()));
            if features.is_some() { &mut seeing } else { &mut programs }
                .extend(known.insert(inputs).then_some(program));
        }
    }

    builder.buckets("generate", &singles).weights(weights);
    for (name, programs) in [("generate_batch", &programs), ("generate_image", &seeing)] {
        if !programs.is_empty() {
            builder.buckets(name, programs);
        }
    }
    let (mut samplers, mut known) = ([const { Vec::new() }; 3], HashSet::new());
    for (signature, meant_for) in singles
        .iter()
        .chain(&programs)
        .chain(&seeing)
        .map(|it| (it.signature(), it.options().devices()))
    {
        let logits = &signature.outputs()[0].shape;
        if !known.insert(logits.unnamed()) {
            continue;
        }
        // The CPU's kernels leave the scores where the host can read them.
        let meant_for =
            if meant_for == MeantFor::Accelerators { meant_for } else { MeantFor::Others };
        for (all, program) in samplers.iter_mut().zip(sampling::programs(logits)?) {
            let program = program.with_options(CompileOptions::default().meant_for(meant_for));
            all.push(signature.mesh().map_or(Ok(program.clone()), |mesh| {
                program.sharded(&Sharding::new(mesh.clone()))
            })?);
        }
    }
    for (name, programs) in SAMPLING_ENTRIES.into_iter().zip(&samplers) {
        builder.buckets(name, programs);
    }
    (text.settings.context, text.settings.page_len) = (context, has_batches.then_some(PAGE));
    text.settings.caches = caches.groups();
    text.add_to(builder);
    Ok(singles)
}

/// The inputs of the entries `generate_batch` and `generate_image`.
type Batch = (
    Tensor,
    Tensor,
    Tensor,
    Tensor,
    Vec<KvCache>,
    Option<Tensor>,
    Vec<Tensor>,
    Option<Tensor>,
    Option<[Tensor; 3]>,
);

/// The tokens and the sequences of each of that entry's programs for one cache, ascending.
struct Buckets(Vec<[usize; 2]>);

impl Buckets {
    fn new(batches: Vec<usize>, chunks: &[usize]) -> Buckets {
        // With twice the largest batch, a short prompt is read while all the others go on.
        let most = batches[batches.len() - 1];
        let longer =
            BTreeSet::from_iter(chunks.iter().copied().chain([2 * most]).filter(|&it| it > most));
        Buckets(
            batches.into_iter().chain(longer).map(|tokens| [tokens, tokens.min(most)]).collect(),
        )
    }

    /// The most sequences, and the most tokens.
    fn largest(&self) -> [usize; 2] {
        let [tokens, sequences] = self.0[self.0.len() - 1];
        [sequences, tokens]
    }
}
