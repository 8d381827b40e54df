//! Telling a model's thinking from its answer, as its text comes.

/// The tags around a thought.
pub(super) const THOUGHTS: [[&str; 2]; 4] = [
    ["<think>", "</think>"],
    ["<thinking>", "</thinking>"],
    ["[THINK]", "[/THINK]"],
    ["<|channel>", "<channel|>"],
];

/// Gemma 4 names its channel after the tag.
const CHANNEL: &str = "thought\n";

/// Where `text` has `tag`, or else ends with a start of it, or else its end.
pub(super) fn may_start(text: &str, tag: &str) -> usize {
    let near = text.len().saturating_sub(tag.len())..text.len();
    let mut starts = near.filter(|&at| text.get(at..).is_some_and(|rest| tag.starts_with(rest)));
    text.find(tag).or_else(|| starts.next()).unwrap_or(text.len())
}

/// How an answer may start.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Thinking {
    /// The template has no thoughts, or has closed an empty one.
    No,
    /// With a thought in these tags, if the model chooses so.
    May([&'static str; 2]),
    /// Within a thought that the prompt has opened.
    Open([&'static str; 2]),
}

impl Thinking {
    /// `end` is the last of the prompt that `template` gave.
    pub fn after(template: &str, end: &str) -> Thinking {
        let end = end.strip_suffix(CHANNEL).unwrap_or(end).trim_end();
        let found = |is_it: &dyn Fn([&str; 2]) -> bool| THOUGHTS.into_iter().find(|&it| is_it(it));
        match found(&|it| end.ends_with(it[0])) {
            Some(tags) => Thinking::Open(tags),
            None if found(&|it| end.ends_with(it[1])).is_some() => Thinking::No,
            None => found(&|it| it.iter().any(|tag| template.contains(tag)))
                .map_or(Thinking::No, Thinking::May),
        }
    }
}

/// Takes the thought that a text starts with out of it, with its tags and the white space around them.
#[derive(Clone)]
pub(super) struct Splitter {
    place: Place,
    /// What cannot be told yet.
    held: String,
    /// Whether white space would come before all else in this place.
    is_fresh: bool,
    pub has_thought: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Start,
    /// Until this tag.
    Thought(&'static str),
    Answer,
}

impl Splitter {
    pub fn new(thinking: Thinking) -> Splitter {
        let place = match thinking {
            Thinking::Open([_, close]) => Place::Thought(close),
            _ => Place::Start,
        };
        Splitter { place, held: String::new(), is_fresh: true, has_thought: place != Place::Start }
    }

    pub fn is_thinking(&self) -> bool {
        matches!(self.place, Place::Thought(_))
    }

    /// Gives what is certainly of the thought, and of the answer. After the last piece, that is all.
    pub fn push(&mut self, piece: &str, is_last: bool) -> [String; 2] {
        self.held += piece;
        let mut thought = String::new();
        if self.place == Place::Start {
            let first = self.held.trim_start();
            let opened = THOUGHTS.iter().find_map(|it| Some((first.strip_prefix(it[0])?, it[1])));
            let is_unsure = match opened {
                Some((rest, close)) => close == THOUGHTS[3][1] && CHANNEL.starts_with(rest),
                None => THOUGHTS.iter().any(|it| it[0].starts_with(first)),
            };
            match opened {
                _ if is_unsure && !is_last => return Default::default(),
                Some((rest, close)) => {
                    let named = rest.strip_prefix(CHANNEL).filter(|_| close == THOUGHTS[3][1]);
                    self.held = named.unwrap_or(rest).into();
                    (self.place, self.has_thought) = (Place::Thought(close), true);
                }
                None => (self.place, self.is_fresh) = (Place::Answer, false),
            }
        }
        if let Place::Thought(close) = self.place {
            let has_ended = self.held.contains(close);
            let end =
                if is_last && !has_ended { self.held.len() } else { may_start(&self.held, close) };
            thought = self.take(self.held[..end].trim_end().len());
            if !has_ended {
                return [thought, String::new()];
            }
            self.held.drain(..may_start(&self.held, close) + close.len());
            (self.place, self.is_fresh) = (Place::Answer, true);
        }
        [thought, self.take(self.held.len())]
    }

    fn take(&mut self, len: usize) -> String {
        let taken = self.held.drain(..len);
        let text = if self.is_fresh { taken.as_str().trim_start() } else { taken.as_str() };
        self.is_fresh &= text.is_empty();
        text.into()
    }
}

#[test]
fn a_leading_thought_is_taken_out_however_the_text_is_cut() {
    for (end, written, expected) in [
        ("", "\n<think>\nSo é \n a.\n</think>\n\nNo <think> ", ["So é \n a.", "No <think> "]),
        ("<think>\n", "Hm</th</think>x", ["Hm</th", "x"]),
        ("", "[THINK]cut [/TH", ["cut [/TH", ""]),
        ("", "<|channel>thought\nHm<channel|>Yes", ["Hm", "Yes"]),
        ("<|channel>thought\n", "Hm<channel|>Yes", ["Hm", "Yes"]),
        ("", "<think></think>", ["", ""]),
        ("", " <thin", ["", " <thin"]),
        ("", " a <think>b</think>", ["", " a <think>b</think>"]),
    ] {
        for len in [1, 3, 100] {
            let (mut splitter, letters) =
                (Splitter::new(Thinking::after("", end)), Vec::from_iter(written.chars()));
            let mut parts = Vec::from_iter(
                letters.chunks(len).map(|it| splitter.push(&String::from_iter(it), false)),
            );
            parts.push(splitter.push("", true));
            assert_eq!(
                [0, 1].map(|at| String::from_iter(parts.iter().map(|it| &*it[at]))),
                expected
            );
        }
    }
    assert_eq!(Thinking::after("</think>", "assistant\n"), Thinking::May(THOUGHTS[0]));
    assert_eq!(Thinking::after("</think>", "<think>\n\n</think>\n\n"), Thinking::No);
}
