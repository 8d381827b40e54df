//! Tokenizing a text of any length at a cost that follows the model's limit.

use std::borrow::Cow;

use tokenizers::{Encoding, OffsetType, TruncationDirection};

use crate::{Error, Result, Tokenizer};

/// Cutting a text changes fewer than this many of the tokens before the cut.
const MARGIN: usize = 128;
/// The bytes for each wanted token that are read at first, which is enough for most text.
const USUAL: usize = 8;
/// The most bytes that an encoder reads for each token that it wants, beyond the first MiB.
const SPARSEST: usize = 256;
/// The bytes of a prompt that are read whatever the vocabulary, since unknown letters may make no tokens.
const UNKNOWN: usize = 64 << 10;
/// The bytes at each end of a run of white space that are always kept, since a token may lie there.
const RUN: usize = 32;

/// How few tokens a tokenizer can make of a text.
pub(crate) struct Sparseness {
    /// The bytes in its longest token.
    longest: usize,
    /// The white space that makes no tokens, however much of it there is.
    blanks: Vec<char>,
}

impl Sparseness {
    pub fn of(tokenizer: &Tokenizer, ids: impl Iterator<Item = u32>) -> Sparseness {
        let tokens = |between: &str| tokenizer.encode_bare(&format!("a {between} b")).ok();
        let plain = tokenizer.encode_bare("a b").ok();
        let is_blank = |letter: &char| {
            let runs = [letter.to_string(), format!("{letter} ")];
            plain.is_some() && runs.iter().all(|run| tokens(&run.repeat(3 * RUN)) == plain)
        };
        Sparseness {
            longest: ids.filter_map(|id| Some(tokenizer.bytes_of(id)?.len())).max().unwrap_or(1),
            blanks: ('\0'..='\u{3000}').filter(|it| it.is_whitespace()).filter(is_blank).collect(),
        }
    }
}

/// A text, or its start, without most of any long run of blanks.
struct Squeezed<'a> {
    text: Cow<'a, str>,
    /// Each place where letters were left out, and the bytes that were so far.
    gaps: Vec<(usize, usize)>,
    is_whole: bool,
}

impl<'a> Squeezed<'a> {
    fn unchanged(text: &'a str, most: usize) -> Squeezed<'a> {
        let start = &text[..text.floor_char_boundary(most)];
        Squeezed { text: start.into(), gaps: Vec::new(), is_whole: text.len() <= most }
    }

    /// It has at most `most` bytes.
    fn new(text: &'a str, blanks: &[char], most: usize) -> Squeezed<'a> {
        if blanks.is_empty() {
            return Squeezed::unchanged(text, most);
        }
        let is_blank = |letter: char| letter.is_whitespace() && blanks.contains(&letter);
        let (mut kept, mut gaps, mut is_whole) = (String::new(), Vec::new(), true);
        let (mut run, mut kinds) = (0..0, Vec::new());
        for (at, letter) in text.char_indices() {
            if at >= run.end && is_blank(letter) {
                run = at..text.len() - text[at..].trim_start_matches(is_blank).len();
                kinds.clear();
            }
            if at >= run.start + RUN && at + RUN < run.end {
                // One of each kind stays, since a normalizer may drop some kinds and divide words at others.
                if kinds.contains(&letter) {
                    gaps.pop_if(|gap: &mut (usize, usize)| gap.0 == kept.len());
                    gaps.push((kept.len(), at + letter.len_utf8() - kept.len()));
                    continue;
                }
                kinds.push(letter);
            }
            if kept.len() + letter.len_utf8() > most {
                is_whole = false;
                break;
            }
            kept.push(letter);
        }
        Squeezed { text: kept.into(), gaps, is_whole }
    }

    /// Where some of its bytes lie in the text that it was made of.
    fn original(&self, (start, end): (usize, usize)) -> (usize, usize) {
        let shift = |at: usize| {
            self.gaps[..self.gaps.partition_point(|gap| gap.0 <= at)].last().map_or(0, |gap| gap.1)
        };
        (start + shift(start), end + shift(end.saturating_sub(1).max(start)))
    }
}

/// The first tokens of a text, with their places in it.
#[derive(Clone)]
pub(crate) struct Start {
    pub tokens: Encoding,
    /// How many the whole text has; an estimate if it was not read to its end.
    pub total: usize,
}

impl Start {
    pub fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len, 0, TruncationDirection::Right);
        // A pair's overflowing parts would be joined each with each.
        self.tokens.take_overflowing();
    }
}

fn first_read(limit: usize) -> usize {
    limit.saturating_add(MARGIN).saturating_mul(USUAL)
}

/// What `encode` makes of a start of `text` that begins with the same `limit + 1` tokens, or of all
/// of it, and the bytes that it read. `count` gives the number of tokens.
fn enough<T>(
    text: &str,
    limit: usize,
    encode: impl Fn(&str) -> Result<T>,
    count: fn(&T) -> usize,
) -> Result<(T, usize)> {
    let (wanted, mut len) = (limit.saturating_add(MARGIN), first_read(limit));
    loop {
        let start = &text[..text.floor_char_boundary(len)];
        let tokens = encode(start)?;
        if start.len() == text.len() || count(&tokens) > wanted {
            return Ok((tokens, start.len()));
        }
        // Each try reads the start again, so it aims past the end, and leaves no short rest for another.
        len = len.saturating_mul((wanted / count(&tokens).max(1) + 1).clamp(2, 16));
        if len > text.len() / 2 {
            len = text.len();
        }
    }
}

impl Tokenizer {
    /// A text that has the same tokens. It is refused unread if it has over `floor` bytes,
    /// and more than `context` of the longest token would.
    pub(crate) fn squeezed_prompt<'a>(
        &self,
        text: &'a str,
        context: usize,
        floor: usize,
    ) -> Result<Cow<'a, str>> {
        if text.len() <= first_read(context) {
            return Ok(text.into());
        }
        let Sparseness { longest, blanks } = self.sparseness();
        let squeezed = Squeezed::new(text, blanks, context.saturating_mul(*longest).max(floor));
        squeezed
            .is_whole
            .then_some(squeezed.text)
            .ok_or(Error::TextTooLong { bytes: text.len(), context })
    }

    /// What `encode` makes of `text`, unless a start of it shows that it has more tokens than `context`.
    pub(crate) fn encode_within(
        &self,
        text: &str,
        context: usize,
        encode: impl Fn(&str) -> Result<Vec<u32>>,
    ) -> Result<Vec<u32>> {
        let squeezed = self.squeezed_prompt(text, context, UNKNOWN)?;
        let (ids, read) = enough(&squeezed, context, encode, Vec::len)?;
        (read == squeezed.len())
            .then_some(ids)
            .ok_or(Error::TextTooLong { bytes: text.len(), context })
    }

    /// The first `limit + 1` tokens of `text`, or all that it has.
    pub(crate) fn start(&self, text: &str, limit: usize) -> Result<Start> {
        let most = limit.saturating_mul(SPARSEST).saturating_add(1 << 20);
        let squeezed = match text.len() <= first_read(limit) {
            true => Squeezed::unchanged(text, most),
            false => Squeezed::new(text, &self.sparseness().blanks, most),
        };
        let encode = |start: &str| self.unframed(start, OffsetType::Byte);
        let (tokens, read) = enough(&squeezed.text, limit, encode, Encoding::len)?;
        if !squeezed.is_whole && tokens.len() <= limit + MARGIN {
            return Err(Error::Invalid(format!(
                "the text is too long: its first {most} bytes hold hardly any tokens"
            )));
        }
        let len = if squeezed.is_whole { squeezed.text.len() } else { text.len() };
        let mut start = Start { total: tokens.len().saturating_mul(len) / read.max(1), tokens };
        start.truncate(limit + 1);
        start.tokens.get_offsets_mut().iter_mut().for_each(|span| *span = squeezed.original(*span));
        Ok(start)
    }
}

#[test]
fn a_sparse_text_is_read_little_more_than_once() {
    for bytes_per_token in [1, 9, 64, 300, usize::MAX] {
        let (text, total) = (" ".repeat(1 << 20), std::cell::Cell::new(0));
        let encode = |start: &str| {
            total.set(total.get() + start.len());
            Ok(start.len() / bytes_per_token)
        };
        let (count, read) = enough(&text, 512, encode, |&count| count).unwrap();
        assert!(read == text.len() || (640..8 * 641).contains(&count), "{count}");
        assert!(total.get() <= read * 3 / 2, "{} for {read}", total.get());
    }
}
