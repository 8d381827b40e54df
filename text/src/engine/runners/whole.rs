//! Sequences that each have a whole cache: those of an encoder-decoder, or of a decoder without the entry `generate_batch`.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use zmlc_runtime::{Arg, Array, Value, shape};

use super::{
    Call, Key, Limits, Part, Runner, Setup,
    programs::{Programs, cache_bytes},
};
use crate::{
    Error, Result,
    engine::cache::{Reuse, Scope, Source, Text, common},
    settings::CacheKind,
    task::{Task, next_bucket},
};

pub(super) struct Whole {
    /// For one sequence.
    single: Programs,
    /// An encoder-decoder's for several, which take a cache and an encoder's output for each.
    rows: Programs,
    /// Its one for the beams of a sequence.
    beams: Programs,
    /// The one that reads prompts, if the decoder does not.
    encoder: Option<Programs>,
    attends_to_source: bool,
    takes_long: bool,
    /// A recurrent state serves only a text that goes on just where it stands.
    rolls_back: bool,
    reuse: Reuse,
    context: usize,
    /// How many positions all caches may have touched, and how many a new one has.
    room: usize,
    least_touched: usize,
    limits: Limits,
    slots: HashMap<Key, Slot>,
    /// The longest unused first.
    idle: VecDeque<Slot>,
}

#[derive(Default)]
struct Slot {
    arrays: Option<Value>,
    /// The cache that its beams share.
    beams: Option<Value>,
    /// The encoder's output.
    memory: Option<Arc<Value>>,
    scope: Scope,
    /// The tokens that are final, and how many of them others may reuse.
    held: Vec<u32>,
    kept: usize,
    written: usize,
    touched: usize,
}

impl Slot {
    fn source_len(&self) -> Option<i32> {
        if let Source::Tokens(ids) = &self.scope.source { Some(ids.len() as i32) } else { None }
    }
}

/// The padding repeats the last token, since another's values might not be finite, and would reach the real ones.
fn padded(ids: &[u32], size: usize) -> Result<Array> {
    let ids = ids.iter().chain(ids.last().into_iter().cycle()).copied().take(size);
    Ok(Array::from_scalars(shape![size; i32], ids)?)
}

impl Whole {
    pub fn new(
        Setup { model, entry, settings, budget, parallel, is_repeatable }: Setup<'_>,
    ) -> Result<Whole> {
        let open = |name: &str| {
            let buckets = model.artifact().entry(name).into_iter().flat_map(|it| it.buckets());
            Programs::new(model, name, buckets.map(|it| it.signature()))
        };
        let (single, rows, context) =
            (open(entry), open(&format!("{entry}_rows")), settings.context);
        let encoder = settings
            .decoder_start
            .map(|_| Task::open(model, "encode", "an encoder-decoder", [1, 3]));
        let first = model.artifact().entry(entry)?.buckets().next();
        let per_token =
            first.map_or(0, |it| cache_bytes(it.signature())).div_ceil(context.max(1) as u64);
        let (room, least_touched) = (
            usize::try_from(budget.bytes / per_token.max(1)).unwrap_or(usize::MAX),
            if budget.is_lazy { 0 } else { context },
        );
        if budget.is_given && room < least_touched {
            return Err(Error::Invalid(format!(
                "the cache may have {} bytes, but the model's context takes {}\n  help: compile it with a smaller --context",
                budget.bytes,
                per_token * context as u64
            )));
        }
        let chunk = single.tokens().max().unwrap_or(1);
        Ok(Whole {
            limits: Limits {
                parallel: parallel.unwrap_or(rows.tokens().max().unwrap_or(4)),
                chunk: usize::MAX,
                longest: room.clamp(least_touched, context),
                widths: Vec::new(),
                is_exact: false,
            },
            single,
            rows,
            beams: open(&format!("{entry}_beams")),
            encoder: encoder.transpose()?.map(|_| open("encode")),
            attends_to_source: model.artifact().entry("encode").is_ok()
                && (settings.decoder_start.is_some() || entry != "generate"),
            takes_long: settings.original_context.is_some(),
            rolls_back: settings.caches.iter().all(|it| it.kind != CacheKind::Recurrent),
            reuse: if is_repeatable { Reuse::Chunks(chunk) } else { Reuse::All },
            context,
            room: room.max(least_touched),
            least_touched,
            slots: HashMap::new(),
            idle: VecDeque::new(),
        })
    }

    fn slot(&mut self, key: Key) -> &mut Slot {
        self.slots.get_mut(&key).expect("it was admitted")
    }

    /// Whether running sequences can touch so many more positions, once idle caches have made way.
    fn make_room(&mut self, more: usize) -> bool {
        let running: usize = more + self.slots.values().map(|it| it.touched).sum::<usize>();
        while running + self.idle.iter().map(|it| it.touched).sum::<usize>() > self.room {
            if self.idle.pop_front().is_none() {
                return false;
            }
        }
        true
    }

    /// Reads a chunk of a decoder's tokens.
    fn read_chunk(&mut self, at: usize, Part { key, ids }: Part<'_>) -> Result<Call> {
        let (start, context) = (self.slot(key).written, self.context);
        // Padding is written to the cache too, where it is masked and later overwritten, so it must fit.
        let fitting = self.single.tokens().filter(|size| start + size <= context);
        let size = next_bucket(fitting, ids.len(), 3)
            .ok_or(Error::PromptTooLong { tokens: start + ids.len(), context })?;
        let (bucket, count) =
            (self.single.tokens().position(|it| it == size).unwrap_or(0), size.min(ids.len()));
        let logits = self.call(bucket, key, (padded(&ids[..count], size)?.into(), count), false)?;
        Ok(Call { logits, rows: vec![(at, count)] })
    }

    fn call(
        &mut self,
        bucket: usize,
        key: Key,
        (ids, count): (Arg<'_>, usize),
        is_ahead: bool,
    ) -> Result<Value> {
        let (program, slot) =
            (self.single.get(bucket)?, self.slots.get_mut(&key).expect("it was admitted"));
        let inputs = (
            ids,
            slot.written as i32,
            if self.attends_to_source { slot.source_len() } else { Some(count as i32) },
            slot.memory.as_deref(),
            slot.arrays.take().map_or_else(|| program.zeros("cache"), Ok)?,
            self.takes_long.then_some(i32::from(slot.scope.long)),
        );
        let [logits, arrays] = match is_ahead {
            // Checking the token would wait for it, and the entry `sample` chooses only those of the vocabulary.
            true => program.clone().unchecked().launch(inputs)?.detach()?.unpack()?,
            false => program.call(inputs)?.unpack()?,
        };
        (slot.arrays, slot.written) = (Some(arrays), slot.written + count);
        Ok(logits)
    }

    /// Reads one token of each of these parts, which are as many as the bucket of `rows` takes.
    fn read_rows(&mut self, bucket: usize, first: usize, parts: &[Part<'_>]) -> Result<Call> {
        let (program, mut caches) = (self.rows.get(bucket)?, Vec::new());
        for part in parts {
            let arrays = self.slots.get_mut(&part.key).and_then(|it| it.arrays.take());
            caches.push(arrays.map_or_else(|| program.zeros("cache.0"), Ok)?);
        }
        let slots = || parts.iter().map(|it| &self.slots[&it.key]);
        let each = |values: Vec<i32>| Array::new(shape![parts.len(); i32], &values);
        let inputs = (
            each(parts.iter().map(|it| it.ids[0] as i32).collect())?,
            each(slots().map(|it| it.written as i32).collect())?,
            slots().map(Slot::source_len).collect::<Option<_>>().map(each).transpose()?,
            Vec::from_iter(slots().filter_map(|it| it.memory.as_deref())),
            caches,
        );
        let [logits, mut caches] = program.call(inputs)?.unpack()?;
        for (at, part) in parts.iter().enumerate() {
            let slot = self.slot(part.key);
            (slot.arrays, slot.written) = (Some(caches.take(&at.to_string())?), slot.written + 1);
        }
        Ok(Call { logits, rows: (first..first + parts.len()).map(|at| (at, 1)).collect() })
    }

    /// Gives a sequence its encoder's output, unless it has that.
    fn encode(&mut self, key: Key) -> Result<()> {
        let slot = self.slots.get_mut(&key).expect("it was admitted");
        match (&slot.memory, &slot.scope.source, &mut self.encoder) {
            (None, Source::Encoded(memory), _) => slot.memory = Some(memory.clone()),
            (None, Source::Tokens(ids), Some(encoder)) => {
                let too_long = Error::PromptTooLong { tokens: ids.len(), context: self.context };
                let (size, bucket) = encoder
                    .tokens()
                    .zip(0..)
                    .filter(|it| it.0 >= ids.len())
                    .min()
                    .ok_or(too_long)?;
                slot.memory =
                    Some(encoder.get(bucket)?.call((padded(ids, size)?, ids.len() as i32))?.into());
            }
            _ => {}
        }
        Ok(())
    }
}

impl Runner for Whole {
    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn preload(&mut self) -> bool {
        self.single.preload(|_| true)
    }

    /// An encoder-decoder's programs for several sequences are only loaded.
    fn warm_up(&mut self) -> Result<Vec<Value>> {
        const KEY: Key = Key::MAX;
        (0..self.rows.tokens().count()).try_for_each(|bucket| self.rows.get(bucket).map(drop))?;
        self.beams.load_all()?;
        let sizes = Vec::from_iter(self.encoder.as_ref().unwrap_or(&self.single).tokens());
        let (mut all, has_input) = (Vec::new(), self.encoder.is_some() || !self.attends_to_source);
        for ids in sizes.into_iter().filter(|_| has_input).map(|size| vec![0; size]) {
            let source =
                self.encoder.as_ref().map_or(Source::None, |_| Source::Tokens(ids[..].into()));
            self.slots.insert(
                KEY,
                Slot { scope: Scope { source, ..Scope::default() }, ..Slot::default() },
            );
            let calls = self.run(&[Part { key: KEY, ids: &ids }]);
            self.slots.remove(&KEY);
            all.extend(calls?.into_iter().map(|it| it.logits));
        }
        Ok(all)
    }

    fn is_loaded(&self, _: usize) -> bool {
        false
    }

    fn loading(&self) -> Duration {
        [&self.single, &self.rows, &self.beams]
            .into_iter()
            .chain(&self.encoder)
            .map(|it| it.loading)
            .sum()
    }

    fn admit(
        &mut self,
        key: Key,
        Text { ids, prompt_len, scope, .. }: Text<'_>,
        others: usize,
    ) -> Option<usize> {
        let known = |slot: &Slot| {
            let len = self.reuse.of(common(&slot.held, &ids[..ids.len() - 1]));
            (slot.scope == *scope && (self.rolls_back || len == slot.written)).then_some(len)
        };
        // Another conversation's cache is not given up for the few tokens that all prompts start with.
        let all = self.idle.iter().enumerate().filter_map(|(at, it)| Some((known(it)?, at)));
        let best = all
            .filter(|&(len, at)| self.attends_to_source || 2 * len >= self.idle[at].held.len())
            .max();
        let is_full = others + self.idle.len() >= self.limits.parallel;
        let is_useless = |it: &Slot| self.attends_to_source || it.held.is_empty();
        let other = self.idle.iter().position(is_useless).or(is_full.then_some(0));
        let (len, index) = best.map_or((0, other), |(len, at)| (len, Some(at)));
        let mut slot = index.and_then(|at| self.idle.remove(at)).unwrap_or_default();
        slot.touched = slot.touched.max(ids.len()).max(self.least_touched);
        if !self.make_room(slot.touched) {
            return None;
        }
        slot.held.truncate(len);
        let (memory, kept) = (slot.memory.filter(|_| best.is_some()), self.reuse.kept(prompt_len));
        self.slots.insert(key, Slot { memory, scope: scope.clone(), kept, written: len, ..slot });
        Some(len)
    }

    fn grow(&mut self, key: Key, len: usize, _: usize) -> bool {
        let more = len.saturating_sub(self.slot(key).touched);
        let has_room = self.make_room(more);
        self.slot(key).touched += if has_room { more } else { 0 };
        has_room
    }

    fn run(&mut self, parts: &[Part<'_>]) -> Result<Vec<Call>> {
        parts.iter().try_for_each(|part| self.encode(part.key))?;
        let (mut calls, mut done) = (Vec::new(), 0);
        while done < parts.len() {
            let widest = self.rows.tokens().zip(0..).filter(|it| it.0 <= parts.len() - done).max();
            let call = match widest {
                Some((rows, bucket)) => self.read_rows(bucket, done, &parts[done..][..rows])?,
                None => self.read_chunk(done, parts[done])?,
            };
            done += call.rows.len();
            calls.push(call);
        }
        Ok(calls)
    }

    fn run_ahead(&mut self, keys: &[Key], ids: &Value) -> Result<Option<Value>> {
        let (&[key], Some(bucket)) = (keys, self.single.tokens().position(|it| it == 1)) else {
            return Ok(None);
        };
        self.call(bucket, key, (ids.into(), 1), true).map(Some)
    }

    fn run_beams(
        &mut self,
        key: Key,
        position: usize,
        rows: &[(u32, Vec<usize>)],
    ) -> Result<Value> {
        self.encode(key)?;
        let (cells, slot) =
            (rows.len() * self.context, self.slots.get_mut(&key).expect("it was admitted"));
        let mut ancestry = vec![false; rows.len() * cells];
        ancestry
            .chunks_mut(cells)
            .zip(rows)
            .for_each(|(sees, row)| row.1.iter().for_each(|&cell| sees[cell] = true));
        let program = self.beams.get(0)?;
        let inputs = (
            Array::from_scalars(shape![rows.len(); i32], rows.iter().map(|it| it.0))?,
            position as i32,
            slot.source_len(),
            slot.memory.as_deref(),
            slot.beams.take().map_or_else(|| program.zeros("cache"), Ok)?,
            Array::new(shape![rows.len(), cells; bool], &ancestry)?,
        );
        let [logits, cache] = program.call(inputs)?.unpack()?;
        slot.beams = Some(cache);
        Ok(logits)
    }

    fn commit(&mut self, key: Key, ids: &[u32]) {
        self.slot(key).held.extend(ids);
    }

    fn rewind(&mut self, key: Key) {
        let slot = self.slot(key);
        slot.written = slot.held.len();
    }

    fn release(&mut self, key: Key) {
        if let Some(mut slot) = self.slots.remove(&key) {
            slot.held.truncate(slot.kept);
            slot.beams = None;
            self.idle.push_back(slot);
        }
    }

    fn reset(&mut self) {
        self.slots.clear();
        self.idle.clear();
    }
}
