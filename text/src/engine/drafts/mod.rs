//! Speculation: guessing each sequence's next tokens, so that one step can check several.
//!
//! A drafter only proposes. Every token is still chosen from the model's own scores, with the random numbers that it would
//! get anyway, and a guess that equals it merely means that the next scores are ready.

mod costs;
mod lookup;
mod model;

use std::time::Duration;

use self::costs::Costs;
pub(super) use self::{lookup::Lookup, model::DraftModel};
use super::{
    cache::Text,
    runners::{Key, Runner},
};
use crate::Result;

/// A wider step must promise this many times the speed of a narrower one.
const MARGIN: f64 = 1.04;
/// A guess that is less likely does not repay even its attention.
const LEAST_CHANCE: f64 = 0.06;
/// The draft model is not asked where the text itself gives a third guess with this chance.
const SURE: f64 = 0.55;

/// How often some kind of guess has been right lately.
#[derive(Clone, Copy)]
struct Odds {
    prior: f64,
    hits: f64,
    trials: f64,
}

impl Odds {
    /// The trials that the prior counts for.
    const WEIGHT: f64 = 4.0;

    fn new(prior: f64) -> Odds {
        Odds { prior, hits: 0.0, trials: 0.0 }
    }

    fn forget(&mut self) {
        (self.hits, self.trials) = (0.97 * self.hits, 0.97 * self.trials);
    }

    fn note(&mut self, is_right: bool) {
        self.forget();
        (self.hits, self.trials) = (self.hits + f64::from(is_right), self.trials + 1.0);
    }

    fn chance(&self) -> f64 {
        (self.hits + Self::WEIGHT * self.prior) / (self.trials + Self::WEIGHT)
    }
}

/// A token, and the chance that it and all guesses before it are right.
#[derive(Clone, Copy)]
pub(super) struct Guess {
    id: u32,
    chance: f64,
}

/// One whose last token is about to be read.
pub(super) struct Sequence<'a> {
    pub key: Key,
    pub text: Text<'a>,
    /// The most guesses that it has a use for.
    pub most: usize,
    /// Whether it drafts whatever that costs.
    pub insists: bool,
    pub lookup: &'a mut Lookup,
}

pub(super) struct Drafter {
    costs: Costs,
    pub model: Option<DraftModel>,
}

impl Drafter {
    pub fn new(widths: &[usize], model: Option<DraftModel>) -> Drafter {
        Drafter { costs: Costs::new(widths), model }
    }

    /// Notes the time of a step that had one token in each row.
    pub fn note(&mut self, rows: usize, time: Duration) {
        self.costs.note(rows, time);
    }

    /// A draft for each sequence, such that together they promise the most tokens a second.
    pub fn propose(
        &mut self,
        all: &mut [Sequence<'_>],
        target: &dyn Runner,
    ) -> Result<Vec<Vec<u32>>> {
        let insists = all.iter().any(|it| it.insists);
        let costs = self.costs.from(all.len(), insists);
        let spare = costs.last().map_or(0, |it| it.0 - all.len());
        let mut drafts = Vec::from_iter(all.iter_mut().map(|it| {
            it.most = it.most.min(spare);
            if it.most > 0 {
                it.lookup.update(it.text.ids, it.text.prompt_len);
            }
            it.lookup.guesses(it.text.ids, it.most)
        }));
        if spare > 0 {
            self.ask_model(all, (&costs, insists), &mut drafts)?;
        }

        let each =
            drafts.iter().enumerate().flat_map(|(at, it)| it.iter().map(move |it| (it.chance, at)));
        let mut ranked = Vec::from_iter(each.filter(|it| it.0 >= LEAST_CHANCE));
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (mut count, mut fastest) = (0, 0.0);
        for (at, &(rows, seconds)) in costs.iter().enumerate() {
            let taken = ranked.len().min(rows - all.len());
            let tokens = all.len() as f64 + ranked[..taken].iter().map(|it| it.0).sum::<f64>();
            let is_at_hand = at == 0 || insists || self.model.is_some() || target.is_loaded(rows);
            if tokens / seconds > MARGIN * fastest
                && (is_at_hand || self.costs.repays_loading(rows, tokens / fastest - seconds))
            {
                (count, fastest) = (taken, tokens / seconds);
            }
        }
        let own = |(at, draft): (usize, &Vec<Guess>)| {
            draft
                .iter()
                .take(ranked[..count].iter().filter(|it| it.1 == at).count())
                .map(|it| it.id)
                .collect()
        };
        Ok(drafts.iter().enumerate().map(own).collect())
    }

    /// Has the draft model guess for as long as a round saves more than it costs, and takes its drafts where they promise more.
    fn ask_model(
        &mut self,
        all: &[Sequence<'_>],
        (costs, insists): (&[(usize, f64)], bool),
        drafts: &mut [Vec<Guess>],
    ) -> Result<()> {
        let Some(model) = &mut self.model else { return Ok(()) };
        let chances = Vec::from_iter(all.iter().map(|it| model.settle(it)));
        let ((fewest, least), widest) = (costs[0], costs[costs.len() - 1].0);
        let (rows, seconds) = costs[(costs.len() - 1).min(2)];
        let per_row = (seconds - least) / (rows - fewest).max(1) as f64;
        let is_sure = |at: usize| drafts[at].get(2).is_some_and(|it| it.chance >= SURE);
        let mut active = Vec::from_iter((0..all.len()).filter(|&at| !is_sure(at)));
        let mut own: Vec<Vec<Guess>> = vec![Vec::new(); all.len()];
        loop {
            active.retain(|&at| own[at].len() < all[at].most);
            let rows = all.len() + own.iter().map(Vec::len).sum::<usize>();
            active.truncate(widest - rows);
            let gain = |&at: &usize| own[at].last().map_or(1.0, |it| it.chance) * chances[at];
            let round = if insists { 0.0 } else { model.timer.seconds.unwrap_or(0.0) };
            // A step with drafts gives more than one token, so a token is worth less than a step.
            let worth = active.iter().map(gain).sum::<f64>() * least / (1.4 * all.len() as f64);
            if active.is_empty() || worth < round + per_row * active.len() as f64 {
                break;
            }
            active = model.extend(all, active, &mut own)?;
        }
        let promise = |draft: &[Guess]| draft.iter().map(|it| it.chance).sum::<f64>();
        for (draft, own) in
            drafts.iter_mut().zip(own).filter(|(draft, own)| promise(own) > promise(draft))
        {
            *draft = own;
        }
        Ok(())
    }
}
