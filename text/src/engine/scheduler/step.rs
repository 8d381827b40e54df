//! One step of the running generations: drafting, calling the model, and choosing tokens.

use std::time::{Duration, Instant};

use zmlc_runtime::Value;

use super::{Request, Scheduler, guarded};
use crate::{
    Error, Finish, Result,
    engine::{
        beams::Search,
        cache::Text,
        drafts::Sequence,
        runners::{Key, Part},
    },
};

/// The calls of one step, whose tokens are still to be chosen or fetched.
pub(super) struct Flight {
    calls: Vec<Launched>,
    /// When it started, moved on by any time for loading programs.
    began: Instant,
}

struct Launched {
    logits: Value,
    /// A token for each row, if the device chooses.
    chosen: Option<Value>,
    rows: Vec<Row>,
}

/// Some tokens of one sequence.
#[derive(Clone, Copy)]
struct Row {
    key: Key,
    start: usize,
    count: usize,
    /// Whether a token is to be chosen after them.
    is_last: bool,
    /// The one token, if it is a guess.
    guess: Option<u32>,
}

/// A process that ends while a program runs may crash.
impl Drop for Launched {
    fn drop(&mut self) {
        let _ = self.chosen.as_ref().map(|it| it.buffer()?.wait());
    }
}

/// What a row offers for choosing a token.
enum Offer<'a> {
    Scores(&'a [f32]),
    Token(u32),
}

impl Scheduler {
    pub(super) fn advance(&mut self) -> Result<()> {
        let flight = match self.ahead.take() {
            Some(flight) => flight,
            None if self.running.is_empty() => return Ok(()),
            None => self.launch()?,
        };
        // The download is queued before the next step, so that it need not wait for that.
        let downloads = flight
            .calls
            .iter()
            .map(|it| it.chosen.as_ref().map(|it| it.buffer()?.start_download()).transpose());
        let (downloads, loading) =
            (downloads.collect::<Result<Vec<_>, _>>()?, self.runner.loading());
        self.ahead = self.launch_after(&flight)?;
        self.stats.lock().steps += 1;

        let before = Vec::from_iter(self.running.iter().map(|it| it.continuation.ids.len()));
        let mut outcomes = Vec::from_iter(self.running.iter().map(|_| None));
        for (Launched { logits, rows, .. }, download) in flight.calls.iter().zip(downloads) {
            // Where the device finds no token, the host finds out why.
            let ids: Vec<i32> =
                download.map_or(Ok(Vec::new()), |it| it.wait()?.to_vec().map_err(Error::from))?;
            let (drawn, vocabulary) =
                (|at: usize| u32::try_from(*ids.get(at)?).ok(), self.model.vocabulary);
            let needs_scores =
                rows.iter().enumerate().any(|(at, row)| row.is_last && drawn(at).is_none());
            if needs_scores && self.model.chooser.is_some() {
                tracing::debug!(
                    "downloading a step's scores, since the device cannot choose all its tokens"
                );
            }
            let mut take_all = |bytes: &[u8]| {
                let mut scores = bytemuck::cast_slice(bytes).chunks(vocabulary);
                for (at, row) in rows.iter().enumerate() {
                    let own = Offer::Scores(scores.next().unwrap_or_default());
                    self.take(row, drawn(at).map_or(own, Offer::Token), &mut outcomes);
                }
            };
            match needs_scores {
                true => logits.buffer()?.with_bytes(take_all)?,
                false => take_all(bytemuck::cast_slice::<f32, _>(&[])),
            }
        }
        self.search(&mut outcomes)?;
        let time = flight.began.elapsed().saturating_sub(self.runner.loading() - loading);
        self.ahead.iter_mut().for_each(|it| it.began = Instant::now());
        self.finish_step(time, &before, outcomes);
        Ok(())
    }

    /// Takes a step for each generation that searches with beams.
    fn search(&mut self, outcomes: &mut [Option<Result<Finish>>]) -> Result<()> {
        for (Request { key, continuation, outlet, .. }, outcome) in
            self.running.iter_mut().zip(outcomes)
        {
            let Some((position, rows)) = continuation.search.as_ref().map(Search::next) else {
                continue;
            };
            let logits = self.runner.run_beams(*key, position, &rows)?;
            let pieces = logits
                .buffer()?
                .with_bytes(|bytes| continuation.search_on(bytemuck::cast_slice(bytes)))?;
            *outcome = pieces
                .map(|all| all.into_iter().for_each(|it| outlet.stage(it)))
                .map(|()| continuation.finish)
                .transpose();
        }
        Ok(())
    }

    fn speculates(&self, request: &Request) -> bool {
        let by_default = self.runner.limits().is_exact || self.drafter.model.is_some();
        request.continuation.speculates.unwrap_or(by_default) && !request.is_suspect
    }

    /// The guesses for each running generation. There are none while a prompt is being read, which fills a call already.
    fn draft(&mut self) -> Result<Vec<Vec<u32>>> {
        let wanted = Vec::from_iter(self.running.iter().map(|it| self.speculates(it)));
        if !wanted.contains(&true) || self.running.iter().any(|it| it.unread().len() > 1) {
            return Ok(Vec::new());
        }
        let mut all =
            Vec::from_iter(self.running.iter_mut().zip(wanted).map(|(request, is_wanted)| {
                let Request { key, continuation, scope, lookup, .. } = request;
                let text = Text {
                    ids: &continuation.ids,
                    prompt_len: continuation.prompt_len,
                    scope,
                    images: None,
                };
                let most = if is_wanted { continuation.steps_after_next() } else { 0 };
                Sequence {
                    key: *key,
                    text,
                    most,
                    insists: continuation.speculates == Some(true),
                    lookup,
                }
            }));
        let mut drafts = self.drafter.propose(&mut all, &*self.runner)?;
        for (Sequence { key, text, .. }, draft) in all.iter().zip(&mut drafts) {
            while !draft.is_empty()
                && !self.runner.grow(*key, text.ids.len() + draft.len(), 1 + draft.len())
            {
                draft.pop();
            }
        }
        Ok(drafts)
    }

    fn loading(&self) -> Duration {
        self.runner.loading()
            + self.drafter.model.as_ref().map_or(Duration::ZERO, |it| it.runner.loading())
    }

    fn launch(&mut self) -> Result<Flight> {
        let (began, before) = (Instant::now(), self.loading());
        let drafts = self.draft()?;
        let (mut parts, mut rows) = (Vec::new(), Vec::new());
        for (at, request) in
            self.running.iter().enumerate().filter(|it| it.1.continuation.search.is_none())
        {
            let (key, ids) = (request.key, request.unread());
            parts.push(Part { key, ids });
            rows.push(Row {
                key,
                start: request.filled,
                count: ids.len(),
                is_last: true,
                guess: None,
            });
            for (id, start) in
                drafts.get(at).into_iter().flat_map(|it| it.chunks(1)).zip(request.filled + 1..)
            {
                parts.push(Part { key, ids: id });
                rows.push(Row { key, start, count: 1, is_last: true, guess: Some(id[0]) });
            }
        }
        let (called, loading) = (Instant::now(), self.runner.loading());
        let calls = self.runner.run(&parts)?;
        if !rows.is_empty() && rows.iter().all(|it| it.count == 1) {
            self.drafter
                .note(rows.len(), called.elapsed().saturating_sub(self.runner.loading() - loading));
        }
        let calls = calls.into_iter().map(|call| {
            let read = |&(at, count): &(usize, usize)| Row {
                count,
                is_last: count == rows[at].count,
                ..rows[at]
            };
            self.launched(call.logits, call.rows.iter().map(read).collect())
        });
        Ok(Flight {
            calls: calls.collect::<Result<_>>()?,
            began: began + (self.loading() - before),
        })
    }

    /// The scores stay on the device unless one of the rows needs them.
    fn launched(&mut self, logits: Value, rows: Vec<Row>) -> Result<Launched> {
        let draw = |(at, row): (usize, &Row)| {
            let continuation =
                &mut self.running.iter_mut().find(|it| it.key == row.key)?.continuation;
            Some((at, continuation.draw_after(row.start + row.count - continuation.ids.len())?))
        };
        let draws =
            rows.iter().enumerate().filter(|it| it.1.is_last).map(draw).collect::<Option<Vec<_>>>();
        let chooser = self.model.chooser.as_ref().zip(draws.filter(|it| !it.is_empty()));
        let chosen = chooser.map(|(it, draws)| it.launch(&logits, &draws)).transpose()?;
        Ok(Launched { logits, chosen, rows })
    }

    /// Queues the next step before this one's tokens are read, so that the device need not wait for the host.
    /// That takes tokens which the device chooses, and the same generations in the same rows.
    fn launch_after(&mut self, flight: &Flight) -> Result<Option<Flight>> {
        let [Launched { chosen: Some(ids), rows, .. }] = &flight.calls[..] else { return Ok(None) };
        let goes_on = |(row, request): (&Row, &Request)| {
            let Request { key, outlet, continuation, .. } = request;
            (row.key, row.is_last) == (*key, true)
                && continuation.steps_after_next() > 0
                && continuation.draws_ahead()
                && !(self.speculates(request) || outlet.is_abandoned() || outlet.is_stalled())
        };
        let is_full = self.running.len() == self.runner.limits().parallel;
        let is_steady = rows.len() == self.running.len()
            && rows.iter().zip(&self.running).all(goes_on)
            && (is_full || self.waiting.iter().all(|it| it.outlet.is_stalled()));
        let rows = Vec::from_iter(rows.iter().map(|it| Row {
            start: it.start + it.count,
            count: 1,
            ..*it
        }));
        if !is_steady || !rows.iter().all(|it| self.runner.grow(it.key, it.start + 1, 1)) {
            return Ok(None);
        }
        let logits = self.runner.run_ahead(&Vec::from_iter(rows.iter().map(|it| it.key)), ids)?;
        let launched = logits.map(|it| self.launched(it, rows)).transpose()?;
        Ok(launched.map(|it| Flight { calls: vec![it], began: Instant::now() }))
    }

    /// Makes a row's tokens final if they are what its sequence has come to, and chooses the token after them.
    fn take(&mut self, row: &Row, offer: Offer<'_>, outcomes: &mut [Option<Result<Finish>>]) {
        let Some(index) = self.running.iter().position(|it| it.key == row.key) else { return };
        let request = &mut self.running[index];
        let is_right = outcomes[index].is_none()
            && row.start == request.filled
            && row.guess.is_none_or(|guess| request.unread() == [guess]);
        if row.guess.is_some() {
            request.usage.drafted += 1;
            request.usage.accepted += usize::from(is_right);
            let mut stats = self.stats.lock();
            stats.drafted_tokens += 1;
            stats.accepted_tokens += u64::from(is_right);
        }
        if !is_right {
            return;
        }
        self.runner.commit(row.key, &request.unread()[..row.count]);
        request.filled += row.count;
        if !row.is_last {
            return;
        }
        let Request { continuation, outlet, .. } = request;
        let chosen = guarded(|| {
            outlet.stage(match offer {
                Offer::Scores(scores) => continuation.choose(scores)?,
                Offer::Token(id) => continuation.accept_drawn(id)?,
            });
            while let Some(piece) = continuation.take_forced()? {
                outlet.stage(piece);
            }
            Ok(continuation.finish)
        });
        request.is_suspect &= chosen.is_err();
        outcomes[index] = chosen.transpose();
    }

    /// Hands each caller its pieces, and lets go of the generations that have ended. `before` has their earlier lengths.
    fn finish_step(
        &mut self,
        time: Duration,
        before: &[usize],
        outcomes: Vec<Option<Result<Finish>>>,
    ) {
        for (request, &before) in self.running.iter_mut().zip(before) {
            let Request { key, continuation, usage, outlet, .. } = request;
            if before == continuation.prompt_len {
                usage.prefill += time;
            } else {
                usage.decoding += time;
                usage.decoded += outlet.staged();
            }
            self.stats.lock().generated_tokens += (continuation.ids.len() - before) as u64;
            outlet.deliver(*usage);
            if self.ahead.is_none() {
                self.runner.rewind(*key);
            }
        }
        for (index, outcome) in outcomes.into_iter().enumerate().rev() {
            let Some(outcome) = outcome else { continue };
            let is_spoiled = matches!(outcome, Err(Error::NotFinite));
            if is_spoiled && !std::mem::replace(&mut self.running[index].is_suspect, true) {
                self.requeue(index);
                continue;
            }
            let mut request = self.release(index, false);
            request.outlet.scores(request.continuation.scores.take());
            request.outlet.end(outcome);
            if is_spoiled {
                self.reset();
            }
        }
        self.ahead.take_if(|_| self.running.is_empty());
    }
}
