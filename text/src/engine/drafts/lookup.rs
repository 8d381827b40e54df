//! Guessing that a text goes on as it did where its latest tokens came before, in the prompt or in the answer.

use std::collections::HashMap;

use super::{Guess, Odds};

/// The earlier places of a pair of tokens that are compared.
const MOST_PLACES: usize = 16;
const LONGEST_MATCH: usize = 32;
/// After a match has broken, it is sought again for this many tokens, and this far on.
const NEARBY: usize = 8;
/// How often a guess is right at first: where a broken match is taken up again, and after matches of 1, 2, 3 or 4, 5 to 8, ... tokens.
const PRIORS: [f64; 7] = [0.4, 0.1, 0.25, 0.45, 0.65, 0.8, 0.9];

/// The tokens before `next` are the latest `len`.
#[derive(Clone, Copy)]
struct Match {
    next: usize,
    len: usize,
}

pub(in crate::engine) struct Lookup {
    /// Where each token and each pair last ended. For each place, where its pair had ended before.
    singles: HashMap<u32, usize>,
    pairs: HashMap<[u32; 2], usize>,
    earlier: Vec<Option<usize>>,
    best: Option<Match>,
    /// Where the last long match stood, and how many tokens there were then.
    broken: Option<(usize, usize)>,
    odds: [Odds; PRIORS.len()],
}

impl Default for Lookup {
    fn default() -> Lookup {
        let (singles, pairs, earlier, best, broken) = Default::default();
        Lookup { singles, pairs, earlier, best, broken, odds: PRIORS.map(Odds::new) }
    }
}

fn class(len: usize) -> usize {
    if len == 0 { 0 } else { (1 + len.next_power_of_two().ilog2() as usize).min(PRIORS.len() - 1) }
}

impl Lookup {
    /// Takes in the tokens that are new. Every guess is scored, whether or not it was checked.
    pub fn update(&mut self, ids: &[u32], prompt_len: usize) {
        for end in self.earlier.len() + 1..=ids.len() {
            let (id, before) = (ids[end - 1], self.best.take());
            if let Some(Match { next, len }) = before {
                self.odds[class(len)].note(ids[next] == id);
                self.best =
                    (ids[next] == id).then_some(Match { next: next + 1, len: len.max(1) + 1 });
                self.broken = (len >= 4).then_some((next, end)).or(self.broken);
            }
            let single = self.singles.insert(id, end);
            let pair = ids[..end].last_chunk().and_then(|&pair| self.pairs.insert(pair, end));
            self.earlier.push(pair);
            if end >= prompt_len {
                self.best =
                    self.search(&ids[..end], pair).or(single.map(|next| Match { next, len: 1 }));
            }
        }
    }

    /// The longest match. Of equals, the nearest to the last long one.
    fn search(&self, ids: &[u32], pair: Option<usize>) -> Option<Match> {
        let places = std::iter::successors(pair, |&end| self.earlier[end - 1]).take(MOST_PLACES);
        let found = places.chain(self.best.map(|it| it.next)).map(|next| {
            let both = ids[..next].iter().rev().zip(ids.iter().rev()).take(LONGEST_MATCH);
            Match { next, len: both.take_while(|(a, b)| a == b).count() }
        });
        let near = self.broken.map_or(ids.len(), |it| it.0);
        found.max_by_key(|it| (it.len, usize::MAX - it.next.abs_diff(near))).or_else(|| {
            let (from, _) = self.broken.filter(|it| ids.len() - it.1 <= NEARBY)?;
            let at = (from..ids.len() - 1).take(NEARBY).find(|&at| ids.last() == Some(&ids[at]))?;
            Some(Match { next: at + 1, len: 0 })
        })
    }

    /// Up to `most` tokens to follow `ids`, which it has been [updated](Self::update) with.
    pub fn guesses(&self, ids: &[u32], most: usize) -> Vec<Guess> {
        let Some(Match { next, mut len }) = self.best else { return Vec::new() };
        let mut chance = 1.0;
        // A match that reaches the end goes on with its own guesses.
        let guess = |&id: &u32| {
            chance *= self.odds[class(len)].chance();
            len = len.max(1) + 1;
            Guess { id, chance }
        };
        ids[next..].iter().cycle().take(most).map(guess).collect()
    }
}

#[test]
fn a_copy_is_followed_through_an_edit_and_wrong_guesses_lose_trust() {
    let guessed = |ids: &[u32], prompt_len| {
        let mut lookup = Lookup::default();
        lookup.update(ids, prompt_len);
        lookup.guesses(ids, 3)
    };
    let ids = |guesses: Vec<Guess>| Vec::from_iter(guesses.iter().map(|it| it.id));
    let prompt = Vec::from_iter((0..20).chain([7, 50]));
    assert_eq!(ids(guessed(&prompt, 22)), [0; 0]);
    assert_eq!(ids(guessed(&[&prompt[..], &[0, 1]].concat(), 22)), [2, 3, 4]);
    assert_eq!(ids(guessed(&[&prompt[..], &[0, 1, 2, 3, 4, 5, 99, 7]].concat(), 22)), [8, 9, 10]);
    assert_eq!(ids(guessed(&[1, 2, 1, 2], 1)), [1, 2, 1]);

    let fickle = Vec::from_iter((100..140).flat_map(|other| [1, 2, other]).chain([1, 2]));
    let [trusting, taught] =
        [fickle.len(), 1].map(|prompt_len| guessed(&fickle, prompt_len)[0].chance);
    assert!(taught < trusting / 4.0, "{taught} and {trusting}");
}
