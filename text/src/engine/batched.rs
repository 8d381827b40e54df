//! Generations that share the calls of the entry `generate_batch`, and the pages of its cache.

use zmlc_runtime::{Array, Executable, PlatformKind, Signature, Value, shape};

use super::{
    pages::{Pages, Table},
    scheduler::{Logits, Request, Runner},
};
use crate::{Error, Generator, Result, buckets::Task};

pub(super) const ENTRY: &str = "generate_batch";

struct Bucket {
    tokens: usize,
    sequences: usize,
    executable: Executable,
}

pub(super) struct Batched {
    buckets: Vec<Bucket>,
    /// The pages in a row of the table.
    row: usize,
    /// What a call costs beside its tokens, in tokens.
    overhead: usize,
    /// Whether the entry has the input `long`.
    takes_long: bool,
    pages: Pages,
    cache: Option<Value>,
}

/// The tokens, the sequences, the pages in a row and the cells of the cache.
fn sizes(signature: &Signature) -> Option<[usize; 4]> {
    let inputs: Vec<Vec<usize>> = signature.inputs().map(|it| it.shape.sizes().collect()).collect();
    let [ids, _, _, pages, cache, ..] = &inputs[..] else { return None };
    let (&[tokens], &[sequences, row], &[_, cells, _]) = (&ids[..], &pages[..], &cache[..]) else {
        return None;
    };
    let has_rows = signature.outputs()[0].shape.dim(0) == Ok(sequences);
    (has_rows && (1..=tokens).contains(&sequences)).then_some([tokens, sequences, row, cells])
}

impl Batched {
    pub fn new(generator: &Generator) -> Result<Batched> {
        let (model, expected) = (generator.model(), "a batched text generator");
        let task = Task::open(model, ENTRY, expected, [1, 2])?;
        let wrong = || Error::WrongModel {
            expected,
            reason: format!("its entry `{ENTRY}` does not fit its generate.json"),
        };
        let all: Vec<_> =
            task.signatures.iter().map(sizes).collect::<Option<_>>().ok_or_else(wrong)?;
        let ([.., row, cells], page) = (all[0], generator.settings().page_len.unwrap_or(0));
        let holds_one = page > 0 && generator.context().div_ceil(page) <= row.min(cells / page);
        if !holds_one || all.iter().any(|it| it[2..] != [row, cells]) {
            return Err(wrong());
        }
        let bucket = |(index, &[tokens, sequences, ..]): (usize, &[usize; 4])| {
            Ok(Bucket { tokens, sequences, executable: task.executable(index)? })
        };
        let mut runner = Batched {
            buckets: all.iter().enumerate().map(bucket).collect::<Result<_>>()?,
            row,
            overhead: if model.platform().kind() == PlatformKind::Cpu { 6 } else { 256 },
            takes_long: generator.settings().original_context.is_some(),
            pages: Pages::new(cells / page, page),
            cache: None,
        };
        (0..all.len())
            .try_for_each(|bucket| generator.warm_up_choosing(&runner.call(bucket, &[])?))?;
        Ok(runner)
    }

    pub fn largest_batch(&self) -> usize {
        self.buckets.iter().map(|bucket| bucket.sequences).max().unwrap_or(1)
    }

    /// Runs the next tokens of each table, and gives a row of logits for each.
    fn call(&mut self, bucket: usize, parts: &[(&Table, &[u32])]) -> Result<Value> {
        let Bucket { tokens, sequences, ref executable } = self.buckets[bucket];
        let [mut starts, mut counts, mut long] = [(); 3].map(|()| vec![0; sequences]);
        let (mut ids, mut pages) = (Vec::with_capacity(tokens), vec![0; sequences * self.row]);
        for (index, (table, next)) in parts.iter().enumerate() {
            (starts[index], counts[index]) = (table.filled as i32, next.len() as i32);
            long[index] = i32::from(table.scope.long);
            ids.extend(next.iter().map(|&id| id as i32));
            let row = pages[index * self.row..].iter_mut();
            row.zip(&table.pages).for_each(|(slot, &page)| *slot = page as i32);
        }
        ids.resize(tokens, 0);
        let inputs = (
            Array::new(shape![tokens; i32], &ids)?,
            Array::new(shape![sequences; i32], &starts)?,
            Array::new(shape![sequences; i32], &counts)?,
            Array::new(shape![sequences, self.row; i32], &pages)?,
            self.cache.take().map_or_else(|| executable.resident_zeros("cache"), Ok)?,
            self.takes_long.then(|| Array::new(shape![sequences; i32], &long)).transpose()?,
        );
        let [logits, cache] = executable.call(inputs)?.unpack()?;
        self.cache = Some(cache);
        Ok(logits)
    }
}

impl Runner for Batched {
    type Seat = Table;

    fn filled(seat: &Table) -> usize {
        seat.filled
    }

    fn chunk(&self) -> usize {
        self.buckets.iter().map(|bucket| bucket.tokens).max().unwrap_or(1)
    }

    fn admit(&mut self, request: &Request, others: usize) -> Option<Table> {
        self.pages.admit(&request.continuation.ids, &request.scope, others)
    }

    fn grow(&mut self, seat: &mut Table, len: usize) -> bool {
        self.pages.grow(seat, len)
    }

    fn step(&mut self, work: &mut [(&mut Table, &[u32])]) -> Result<Vec<Logits>> {
        let unread: Vec<usize> = work.iter().map(|(table, ids)| ids.len() - table.filled).collect();
        let total: usize = unread.iter().sum();
        let yield_of = |bucket: &Bucket| {
            total.min(bucket.tokens) as f64 / (bucket.tokens + self.overhead) as f64
        };
        let fitting = self.buckets.iter().enumerate().filter(|it| it.1.sequences >= work.len());
        let best = fitting.max_by(|a, b| yield_of(a.1).total_cmp(&yield_of(b.1)));
        let (bucket, &Bucket { tokens, .. }) =
            best.expect("no more run than the largest batch has");

        // Each sequence gets a token, and the rest go to the oldest prompts.
        let mut spare = tokens - work.len();
        let counts = unread.iter().map(|&unread| {
            let more = spare.min(unread - 1);
            spare -= more;
            1 + more
        });
        let counts: Vec<usize> = counts.collect();
        let parts = work.iter().zip(&counts);
        let parts: Vec<_> =
            parts.map(|((table, ids), &count)| (&**table, &ids[table.filled..][..count])).collect();
        let logits = self.call(bucket, &parts)?;
        for ((table, ids), &count) in work.iter_mut().zip(&counts) {
            let written = &ids[table.filled..][..count];
            self.pages.fill(table, written);
        }
        let ready = (0..work.len()).filter(|&at| counts[at] == unread[at]);
        let rows: Vec<_> = ready.map(|index| (index, index)).collect();
        Ok(Vec::from_iter((!rows.is_empty()).then_some(Logits { value: logits, rows })))
    }

    fn release(&mut self, seat: Table, _: &[u32]) {
        self.pages.release(seat);
    }

    fn reset(&mut self) {
        self.cache = None;
        self.pages.clear();
    }
}
