//! Sequences that share the calls of the entry `generate_batch`, and the pages of its cache.
//!
//! A call writes all its keys before any token attends. So a draft is checked by giving each of its tokens a row of its
//! own with the same pages, and needs no other program than a batch does.

use std::{collections::HashMap, time::Duration};

use zmlc_runtime::{
    Arg, Array, MeantFor, PlatformKind, Signature, Value, internal::runs_as, shape,
};

use super::{
    Call, Key, Limits, MOST_CHECKED, Part, Runner, Setup,
    images::{self, Next, Sight},
    programs::{Programs, cache_arrays, cache_bytes},
};
use crate::{
    Error, Result,
    engine::cache::{
        Reuse, Text,
        capacity::Budget,
        tree::{Cache, Table},
    },
    settings::{CacheGroup, CacheKind},
    task::Task,
};

pub(super) const ENTRY: &str = "generate_batch";
const EXPECTED: &str = "a batched text generator";

/// Unless its memory is given, the CPU's cache keeps this many tokens of ended sequences, within this many bytes.
const KEPT: (usize, u64) = (16_384, 1 << 30);

pub(super) struct Paged {
    programs: Programs,
    /// The tokens and the sequences of each bucket.
    buckets: Vec<[usize; 2]>,
    /// For each number of unread tokens up to a chunk, what the cheapest calls for them cost.
    costs: Vec<usize>,
    /// What a call costs beside its tokens, in tokens.
    overhead: usize,
    /// The length of a row in the input `pages`, and in each table after it.
    rows: Vec<usize>,
    /// The first of those that has a pool.
    first_table: usize,
    takes_long: bool,
    sight: Option<Sight>,
    is_repeatable: bool,
    limits: Limits,
    cache: Cache,
    empty: Cache,
    tables: HashMap<Key, Table>,
    arrays: Option<Value>,
}

/// What a call runs.
enum Program {
    /// This bucket.
    Text(usize),
    /// The one for images, with its own inputs.
    Image([Array; 3]),
}

/// One group of caches in an entry.
struct Group {
    kind: CacheKind,
    units: usize,
    unit_bytes: u64,
}

/// The tokens, the sequences, and the pages in a row.
fn sizes(signature: &Signature) -> Option<[usize; 3]> {
    let sizes = |at: usize| Some(Vec::from_iter(signature.inputs().nth(at)?.shape.sizes()));
    let (&[tokens], &[sequences, row]) = (&sizes(0)?[..], &sizes(3)?[..]) else { return None };
    let has_rows = signature.outputs()[0].shape.dim(0) == Ok(sequences);
    (has_rows && (1..=tokens).contains(&sequences)).then_some([tokens, sequences, row])
}

fn groups(signature: &Signature, described: &[CacheGroup], page: usize) -> Option<Vec<Group>> {
    let arrays = Vec::from_iter(cache_arrays(signature));
    let whole = [CacheGroup::new(CacheKind::Full, (0..arrays.len()).collect())];
    let group = |CacheGroup { kind, arrays: own }: &CacheGroup| {
        let own = own.iter().map(|&at| arrays.get(at)).collect::<Option<Vec<_>>>()?;
        let first = own.first()?;
        let units = if *kind == CacheKind::Recurrent {
            first.dim(0).ok()?
        } else {
            first.dim(1).ok()?.checked_div(page)?
        };
        let unit_bytes =
            own.iter().map(|it| it.byte_size()).sum::<usize>().checked_div(units)? as u64;
        Some(Group { kind: *kind, units, unit_bytes })
    };
    if described.is_empty() { &whole[..] } else { described }.iter().map(group).collect()
}

/// The buckets of the largest cache that suits the device and its memory, or else of the smallest.
fn choose_cache<'a>(
    setup: &Setup<'a>,
    kind: PlatformKind,
) -> Result<(Vec<&'a Signature>, MeantFor)> {
    let (all, kernels) = (
        setup.model.artifact().entry(ENTRY)?.buckets(),
        setup.model.platform().kernel_isa().is_some(),
    );
    let mut caches =
        Vec::from_iter(all.clone().map(|it| (cache_bytes(it.signature()), it.meant_for())));
    caches.sort_by_key(|it| it.0);
    caches.dedup();
    let suited =
        caches.iter().rev().find(|it| it.1.includes(kind, kernels) && setup.budget.admits(it.0));
    let &(bytes, meant_for) = suited.unwrap_or(&caches[0]);
    let Budget { bytes: given, is_given, is_lazy, .. } = setup.budget;
    if is_given && !is_lazy && bytes > given {
        return Err(Error::Invalid(format!(
            "the cache may have {given} bytes, but the smallest that the model was compiled for has {bytes}\n  help: compile it with a smaller --cache-tokens"
        )));
    }
    let serves = |it: MeantFor| it == meant_for || it.includes(kind, kernels);
    let own = all.filter(|it| cache_bytes(it.signature()) == bytes && serves(it.meant_for()));
    Ok((own.map(|it| it.signature()).collect(), meant_for))
}

impl Paged {
    pub fn new(setup: Setup<'_>) -> Result<Paged> {
        let Setup { model, settings, budget, is_repeatable, .. } = setup;
        Task::open(model, ENTRY, EXPECTED, [1, 2])?;
        let (kind, page) = (runs_as(model), settings.page_len.unwrap_or(0));
        let (signatures, meant_for) = choose_cache(&setup, kind)?;
        let wrong = || Error::WrongModel {
            expected: EXPECTED,
            reason: format!("its entry `{ENTRY}` does not fit its generate.json"),
        };
        let all: Vec<_> =
            signatures.iter().map(|it| sizes(it)).collect::<Option<_>>().ok_or_else(wrong)?;
        let groups =
            groups(signatures[0], &settings.caches, page).filter(|_| page > 0).ok_or_else(wrong)?;
        let [chunk, batch, row] =
            [0, 1, 2].map(|at| all.iter().map(|it| it[at]).max().unwrap_or(1));

        let seeing = model.artifact().entry(images::ENTRY).into_iter().flat_map(|it| it.buckets());
        let is_suited = |it: &MeantFor| {
            *it == meant_for
                || *it == MeantFor::Accelerators && kind != PlatformKind::Cpu
                || *it == MeantFor::All
        };
        let seeing = seeing
            .filter(|it| {
                cache_bytes(it.signature()) == cache_bytes(signatures[0])
                    && is_suited(&it.meant_for())
            })
            .last();
        let sight = settings
            .images
            .as_ref()
            .map(|it| Ok::<_, Error>(Sight::new(model, it, seeing.ok_or_else(wrong)?.signature())))
            .transpose()?;
        // The most tokens of any call.
        let widest = sight.as_ref().map_or(chunk, |it| it.tokens.max(chunk));
        let units = |group: &Group, tokens: usize| {
            group.units.min(group.kind.units(tokens, [page, batch, widest]))
        };
        let tokens_within = |bytes: u64| {
            let fits = |tokens| {
                groups.iter().map(|it| units(it, tokens) as u64 * it.unit_bytes).sum::<u64>()
                    <= bytes
            };
            (0..32).rev().fold(
                0,
                |tokens, bit| if fits(tokens | 1 << bit) { tokens | 1 << bit } else { tokens },
            )
        };
        let tokens = tokens_within(if budget.is_lazy { budget.bytes } else { u64::MAX });
        let is_sparse = meant_for == MeantFor::CpuKernels && !budget.is_given;
        let kept = if is_sparse { tokens_within(KEPT.1).min(KEPT.0) } else { tokens };
        let pools =
            Vec::from_iter(groups.iter().map(|it| (it.kind, units(it, tokens), units(it, kept))));
        let longest = pools.iter().map(|it| it.0.longest(it.1, [page, widest]));
        let longest = longest.fold(settings.context, usize::min);
        let is_paged = groups[0].kind != CacheKind::Recurrent;
        let rows = groups.iter().map(|it| if it.kind == CacheKind::Recurrent { 2 } else { row });

        let buckets = Vec::from_iter(all.iter().map(|it| [it[0], it[1]]));
        let (overhead, mut costs) = (if kind == PlatformKind::Cpu { 8 } else { 256 }, vec![0]);
        for unread in 1..=chunk {
            let cost = |&[tokens, _]: &[usize; 2]| {
                overhead + tokens + costs[unread.saturating_sub(tokens)]
            };
            costs.push(buckets.iter().map(cost).min().unwrap_or(0));
        }
        let mut widths = Vec::from_iter(
            buckets.iter().filter(|it| it[0] == it[1] && it[0] <= MOST_CHECKED).map(|it| it[0]),
        );
        widths.sort_unstable();
        let has_kernels =
            |it: zmlc_runtime::artifact::Bucket<'_>| it.has_form_for(PlatformKind::Cpu);
        let is_exact = kind == PlatformKind::Cpu
            && model.platform().kernel_isa().is_some()
            && model.artifact().entry(ENTRY)?.buckets().any(has_kernels);
        let whole_chunks = (1..=page).map(|it| it * chunk).find(|it| it.is_multiple_of(page));
        let reuse = whole_chunks.filter(|_| is_repeatable).map_or(Reuse::All, Reuse::Chunks);
        let empty = Cache::new(&pools, [page, widest], reuse);
        Ok(Paged {
            programs: Programs::new(model, ENTRY, signatures),
            buckets,
            costs,
            overhead,
            rows: (!is_paged).then_some(row).into_iter().chain(rows).collect(),
            first_table: usize::from(!is_paged),
            takes_long: settings.original_context.is_some(),
            sight,
            is_repeatable,
            limits: Limits {
                parallel: batch.min(setup.parallel.unwrap_or(usize::MAX)),
                chunk,
                longest: if is_paged { longest.min(row * page) } else { longest },
                widths,
                is_exact,
            },
            cache: empty.clone(),
            empty,
            tables: HashMap::new(),
            arrays: None,
        })
    }

    /// The first of the cheapest calls for so many rows and tokens.
    fn bucket_for(&self, rows: usize, unread: usize) -> usize {
        let unread = unread.min(self.limits.chunk);
        let cost = |&(_, &[tokens, _]): &(usize, &[usize; 2])| {
            (
                self.overhead + tokens + self.costs[unread.saturating_sub(tokens)],
                usize::MAX - tokens,
            )
        };
        let fitting = self.buckets.iter().enumerate().filter(|it| it.1[1] >= rows);
        fitting.min_by_key(cost).expect("no more run than the largest batch has").0
    }

    /// One call for these parts. Each gets a token, and the rest go to the first.
    fn read(&mut self, all: &[Part<'_>], parts: &[usize]) -> Result<Call> {
        let bucket = self.bucket_for(parts.len(), parts.iter().map(|&at| all[at].ids.len()).sum());
        let tokens = self.buckets[bucket][0];
        let (mut spare, mut ids, mut rows) =
            (tokens - parts.len(), Vec::with_capacity(tokens), Vec::new());
        for &at in parts {
            let Part { key, ids: unread } = all[at];
            let count = self.cache.trimmed(&self.tables[&key], unread.len().min(1 + spare));
            spare -= count - 1;
            ids.extend(unread[..count].iter().map(|&id| id as i32));
            rows.push((at, count));
        }
        ids.resize(tokens, 0);
        let (ids, counts) =
            (Array::new(shape![tokens; i32], &ids)?, rows.iter().map(|it| (all[it.0].key, it.1)));
        Ok(Call { logits: self.call(Program::Text(bucket), ids.into(), counts, false)?, rows })
    }

    /// One call for the part `at`, among whose tokens are an image's.
    fn read_image(&mut self, at: usize, Part { key, ids }: Part<'_>) -> Result<Call> {
        let (table, sight) = (&self.tables[&key], self.sight.as_mut().expect("it has images"));
        let count = if sight.settings.whole.is_some() {
            ids.len()
        } else {
            self.cache.trimmed(table, ids.len())
        };
        let (image, padded) = (
            sight.inputs(key, table.written..table.written + count)?,
            ids[..count].iter().copied().chain(std::iter::repeat(0)),
        );
        let ids = Array::from_scalars(shape![sight.tokens; i32], padded.take(sight.tokens))?;
        Ok(Call {
            logits: self.call(
                Program::Image(image),
                ids.into(),
                [(key, count)].into_iter(),
                false,
            )?,
            rows: vec![(at, count)],
        })
    }

    /// Writes so many tokens for each key, and gives a row of logits for each.
    fn call(
        &mut self,
        program: Program,
        ids: Arg<'_>,
        parts: impl Iterator<Item = (Key, usize)>,
        is_ahead: bool,
    ) -> Result<Value> {
        let sequences =
            if let Program::Text(bucket) = program { self.buckets[bucket][1] } else { 1 };
        let [mut starts, mut counts, mut long, mut shifts] = [(); 4].map(|()| vec![0; sequences]);
        let mut tables = Vec::from_iter(self.rows.iter().map(|row| vec![0; sequences * row]));
        for (at, (key, count)) in parts.enumerate() {
            let table = self.tables.get_mut(&key).expect("it was admitted");
            (starts[at], counts[at], long[at]) =
                (table.written as i32, count as i32, table.scope.long.into());
            shifts[at] = self.sight.as_ref().map_or(0, |it| it.shift(key, table.written));
            for (pool, (all, row)) in
                tables.iter_mut().zip(&self.rows).skip(self.first_table).enumerate()
            {
                self.cache.row(table, (pool, count), &mut all[at * row..][..*row]);
            }
            table.written += count;
        }
        let each = |values: &[i32]| Array::new(shape![sequences; i32], values);
        let tables = tables
            .iter()
            .zip(&self.rows)
            .map(|(all, &row)| Array::new(shape![sequences, row; i32], all));
        let (mut tables, takes_shifts) = (
            tables.collect::<Result<Vec<_>, _>>()?,
            self.sight.as_ref().is_some_and(|it| it.settings.has_grid),
        );
        let (program, image) = match program {
            Program::Text(bucket) => (self.programs.get(bucket)?, None),
            Program::Image(image) => {
                (self.sight.as_mut().expect("it has images").program.get(0)?, Some(image))
            }
        };
        let inputs = (
            ids,
            each(&starts)?,
            each(&counts)?,
            tables.remove(0),
            self.arrays.take().map_or_else(|| program.zeros("cache"), Ok)?,
            self.takes_long.then(|| each(&long)).transpose()?,
            tables,
            takes_shifts.then(|| each(&shifts)).transpose()?,
            image,
        );
        let [logits, arrays] = match is_ahead {
            // Checking the tokens would wait for them, and the entry `sample` chooses only those of the vocabulary.
            true => program.clone().unchecked().launch(inputs)?.detach()?.unpack()?,
            false => program.call(inputs)?.unpack()?,
        };
        self.arrays = Some(arrays);
        Ok(logits)
    }
}

impl Runner for Paged {
    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn preload(&mut self) -> bool {
        let widest = self.limits.widths.last().copied().unwrap_or(0);
        self.programs.preload(|tokens| tokens == 1 || tokens >= widest)
    }

    fn warm_up(&mut self) -> Result<Vec<Value>> {
        self.programs.load_all()?;
        self.sight.iter_mut().try_for_each(|it| it.program.load_all())?;
        let all = 0..self.buckets.len();
        let idle = |bucket: usize| {
            let ids = Array::zeros(shape![self.buckets[bucket][0]; i32])?;
            self.call(Program::Text(bucket), ids.into(), std::iter::empty(), false)
        };
        all.map(idle).collect()
    }

    fn is_loaded(&self, width: usize) -> bool {
        self.programs.is_loaded(self.bucket_for(width, width))
    }

    fn loading(&self) -> Duration {
        self.programs.loading
    }

    fn admit(&mut self, key: Key, text: Text<'_>, others: usize) -> Option<usize> {
        let table = self.cache.admit(text, others)?;
        self.sight.iter_mut().zip(text.images).for_each(|(it, images)| it.admit(key, images));
        Some(self.tables.entry(key).or_insert(table).filled)
    }

    fn grow(&mut self, key: Key, len: usize, parts: usize) -> bool {
        self.tables.get_mut(&key).is_some_and(|table| self.cache.grow(table, len, parts))
    }

    fn run(&mut self, parts: &[Part<'_>]) -> Result<Vec<Call>> {
        let (mut parts, mut texts, mut images) = (parts.to_vec(), Vec::new(), Vec::new());
        for (at, Part { key, ids }) in parts.iter_mut().enumerate() {
            let next = self
                .sight
                .as_ref()
                .map(|it| it.next(*key, self.tables[key].written, ids.len(), self.limits.chunk));
            let (count, kind) = match next.unwrap_or(Next::Text(ids.len())) {
                Next::Text(count) => (count, &mut texts),
                Next::Image(count) => (count, &mut images),
            };
            *ids = &ids[..count];
            kind.push(at);
        }
        let (apart, together): (Vec<usize>, _) =
            texts.into_iter().partition(|&at| self.is_repeatable && parts[at].ids.len() > 1);
        let calls = apart.chunks(1).chain((!together.is_empty()).then_some(&together[..]));
        let mut calls = calls.map(|own| self.read(&parts, own)).collect::<Result<Vec<_>>>()?;
        for at in images {
            calls.push(self.read_image(at, parts[at])?);
        }
        Ok(calls)
    }

    fn run_ahead(&mut self, keys: &[Key], ids: &Value) -> Result<Option<Value>> {
        let bucket = self.bucket_for(keys.len(), keys.len());
        let fits = self.buckets[bucket][0] == ids.buffer()?.shape().len();
        fits.then(|| {
            self.call(Program::Text(bucket), ids.into(), keys.iter().map(|&key| (key, 1)), true)
        })
        .transpose()
    }

    fn commit(&mut self, key: Key, ids: &[u32]) {
        self.tables.get_mut(&key).into_iter().for_each(|table| self.cache.commit(table, ids));
    }

    fn rewind(&mut self, key: Key) {
        self.tables.get_mut(&key).into_iter().for_each(|table| self.cache.rewind(table));
    }

    fn release(&mut self, key: Key) {
        self.sight.iter_mut().for_each(|it| it.release(Some(key)));
        self.tables.remove(&key).into_iter().for_each(|table| self.cache.release(table));
    }

    fn reset(&mut self) {
        (self.cache, self.arrays) = (self.empty.clone(), None);
        self.tables.clear();
        self.sight.iter_mut().for_each(|it| it.release(None));
    }
}
