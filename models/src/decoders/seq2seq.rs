//! The entries of a model whose decoder attends to an encoded prompt.

use zmlc_compiler::{ArtifactBuilder, Result, nn::KvCache, prelude::*};

use crate::{
    ModelOptions, TextAssets,
    blocks::{Memory, MultiHead, Rows},
    files::unused,
    options::bucket_sizes,
};

/// One call of a decoder, for as many tokens of each of several sequences.
pub(super) struct Turn {
    pub ids: Tensor,
    /// That of each token in its text.
    pub positions: Tensor,
    /// For each sequence, the cell of its cache that is written first, and the length of its prompt.
    pub cells: Vec<Tensor>,
    pub lens: Vec<Tensor>,
    /// If the tokens are the beams of one sequence, which cells each one sees, as `[q, k]`.
    pub ancestry: Option<Tensor>,
}

/// For each sequence, a cache for each layer.
pub(super) type Caches = Vec<Vec<KvCache>>;

pub(super) trait EncoderDecoder: Tree {
    /// Each of the decoder's layers' attention to its own text, and to the prompt.
    fn attentions(&self) -> Vec<[&MultiHead; 2]>;

    /// All that those take, or nothing if that is not known.
    fn rows(&self) -> Vec<Rows>;

    /// `real` is false at padding.
    fn encode(&self, ids: Tensor, real: Tensor) -> Tensor;

    /// Gives the logits after each token.
    fn decode(&self, turn: &Turn, memories: Vec<Memory>, caches: Caches) -> (Tensor, Caches);
}

/// Adds `encode` and the entries that generate, for prompts and answers of up to `context` tokens.
pub(super) fn add<M: EncoderDecoder>(
    builder: &mut ArtifactBuilder,
    (model, weights): (&M, &Weights),
    (mut text, context): (TextAssets, usize),
    options: &ModelOptions,
) -> Result<()> {
    let mut lengths = bucket_sizes(
        "lengths",
        options.shapes.lengths.as_deref(),
        &[16, 32, 64, 128, 256, 384, 512, 768],
        context,
    )?;
    lengths.extend((!lengths.contains(&context)).then_some(context));
    let (dtype, attentions) =
        (options.memory_dtype_for(weights, &model.rows())?, model.attentions());
    let encode = |length: usize| {
        let encode = |model: &M, (ids, len): (Tensor, Tensor)| -> Memory {
            let encoded = model.encode(ids, len.length_mask(("s", length)));
            let padded = |rows: Tensor| rows.pad("s", 0, (context - length) as isize, 0);
            model.attentions().iter().map(|it| it[1].memory(encoded, dtype).map(padded)).collect()
        };
        trace(model, encode, (shape![s = length; i32], shape![; i32]))?
            .with_input_names(["ids", "len"])
    };
    let encoders: Vec<Program> = lengths.into_iter().map(encode).collect::<Result<_>>()?;

    let memory =
        Vec::from_iter(attentions.iter().map(|it| [(); 2].map(|()| it[1].shape(context, dtype))));
    let caches = |cells: usize| {
        Vec::from_iter(attentions.iter().map(|it| KvCache::placeholder(it[0].shape(cells, dtype))))
    };
    let named = |program: Result<Program>, inputs: &[&str]| {
        program?.with_input_names(inputs)?.with_output_names(["logits", "cache"])
    };
    let one = |model: &M,
               (ids, start, len, memory, caches, ancestry): (
        Tensor,
        Tensor,
        _,
        _,
        _,
        Option<Tensor>,
    )| {
        let beams = ids.dim("s");
        let turn = Turn {
            ids,
            positions: start.expand(0, ("s", beams)),
            cells: vec![start * beams],
            lens: vec![len],
            ancestry,
        };
        let (logits, mut caches) = model.decode(&turn, vec![memory], vec![caches]);
        (if ancestry.is_some() { logits } else { logits.squeeze("s") }, caches.remove(0))
    };
    let single = |beams: usize| {
        let ancestry = (beams > 1).then(|| shape![q = beams, k = beams * context; bool]);
        let names =
            &["ids", "start", "len", "memory", "cache", "ancestry"][..5 + usize::from(beams > 1)];
        named(
            trace(
                model,
                one,
                (
                    shape![s = beams; i32],
                    shape![; i32],
                    shape![; i32],
                    memory.clone(),
                    donated(caches(beams * context)),
                    ancestry,
                ),
            ),
            names,
        )
    };
    let several =
        |model: &M, (ids, starts, lens, memories, caches): (Tensor, Tensor, Tensor, _, _)| {
            model.decode(
                &Turn {
                    ids,
                    positions: starts,
                    cells: starts.unstack("s"),
                    lens: lens.unstack("s"),
                    ancestry: None,
                },
                memories,
                caches,
            )
        };
    let batched = |b: usize| {
        let each = || shape![s = b; i32];
        named(
            trace(
                model,
                several,
                (
                    each(),
                    each(),
                    each(),
                    vec![memory.clone(); b],
                    donated(vec![caches(context); b]),
                ),
            ),
            &["ids", "starts", "lens", "memory", "cache"],
        )
    };
    let (step, batches) =
        (single(1)?, options.row_counts()?.into_iter().map(batched).collect::<Result<Vec<_>>>()?);

    unused::refuse(weights, encoders.iter().chain([&step]))?;
    builder.entry("generate", &step).buckets("encode", &encoders).weights(weights);
    if !batches.is_empty() {
        builder.buckets("generate_rows", &batches);
    }
    if let Some(beams) = &text.settings.beams {
        builder.entry("generate_beams", &single(beams.count)?);
    }
    text.settings.context = context;
    text.add_to(builder);
    Ok(())
}
