//! From a model's scores to text: sampling, decoding, and knowing when to stop.

use std::borrow::Cow;

use crate::{Error, GenerateOptions, Generator, LogProbs, Result, Sampler, Tokenizer};

/// Why a generation ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Finish {
    /// The model chose a stop token, or the constraint allows nothing else.
    StopToken,
    /// It reached [`GenerateOptions::max_tokens`].
    MaxTokens,
    /// The prompt and the new tokens fill the context.
    ContextFull,
    /// It gave an error.
    Failed,
    /// The text reached a [stop string](GenerateOptions::stop).
    StopString,
}

/// What one step adds to a continuation.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Piece {
    /// The text that has become certain. It may be empty, and never splits a character.
    pub text: String,
    /// The new token, unless it was a stop token.
    pub id: Option<u32>,
    /// That token's, if they were [asked for](GenerateOptions::log_probs).
    pub log_probs: Option<LogProbs>,
}

pub(crate) struct Continuation {
    generator: Generator,
    pub sampler: Sampler,
    detokenizer: Detokenizer,
    tidier: Option<Tidier>,
    stops: Stops,
    max_tokens: Option<usize>,
    log_probs: Option<usize>,
    /// The prompt, then the new tokens.
    pub ids: Vec<u32>,
    pub prompt_len: usize,
    /// What the decoder has seen, if that is not `ids`.
    decoded: Option<Vec<u32>>,
    pub finish: Option<Finish>,
}

impl Continuation {
    pub fn new(generator: &Generator, prompt: &[u32], options: &GenerateOptions) -> Result<Self> {
        generator.check(prompt)?;
        let vocabulary = generator.vocabulary();
        if let Some(&id) = options.bias.keys().find(|&&id| id as usize >= vocabulary) {
            return Err(Error::UnknownToken { id, vocabulary });
        }
        let decoded = generator.settings().decoder_start.map(|start| vec![start]);
        let seen = decoded.as_deref().unwrap_or(prompt);
        let options = &options.or(&generator.settings().defaults, seen.len());
        let mut continuation = Continuation {
            generator: generator.clone(),
            sampler: Sampler::new(options, seen)?.with_cutoffs(&generator.settings().defaults),
            detokenizer: Detokenizer::after(
                if decoded.is_some() { &[] } else { prompt },
                options.special_tokens,
            ),
            tidier: generator.settings().tidies_spaces.then(Tidier::default),
            stops: Stops { strings: options.stops.clone(), held: String::new() },
            max_tokens: options.max_tokens,
            log_probs: options.log_probs,
            ids: prompt.to_vec(),
            prompt_len: prompt.len(),
            decoded,
            finish: None,
        };
        continuation.finish = continuation.limit();
        Ok(continuation)
    }

    fn seen(&self) -> &[u32] {
        self.decoded.as_ref().unwrap_or(&self.ids)
    }

    fn limit(&self) -> Option<Finish> {
        self.sampler.is_done().then_some(Finish::StopToken).or_else(|| self.limit_after(0))
    }

    /// What would end it after so many more tokens, whatever they are.
    fn limit_after(&self, more: usize) -> Option<Finish> {
        if self.max_tokens == Some(self.ids.len() + more - self.prompt_len) {
            return Some(Finish::MaxTokens);
        }
        (self.seen().len() + more >= self.generator.context()).then_some(Finish::ContextFull)
    }

    /// Whether its next token is not sure to be the last.
    pub fn may_go_on(&self) -> bool {
        self.limit_after(1).is_none()
    }

    /// Whether all its tokens are to be read as those of a long text, once it has so many more.
    pub fn is_long_after(&self, more: usize) -> bool {
        let settings = self.generator.settings();
        settings.is_long(if settings.rereads { self.ids.len() + more } else { self.prompt_len })
    }

    /// Whether it needs only tokens, and no scores.
    pub fn can_delegate(&self) -> bool {
        self.log_probs.is_none()
            && !self.generator.settings().defaults.has_rules()
            && self.sampler.can_delegate(self.generator.vocabulary())
    }

    /// Adds one token, given the scores after all of `ids`, and may finish.
    pub fn push(&mut self, logits: &[f32]) -> Result<Piece> {
        let (settings, mut scores) = (self.generator.settings(), Cow::Borrowed(logits));
        if settings.defaults.has_rules() {
            let so_far = (self.seen(), self.ids.len() - self.prompt_len);
            settings.defaults.apply(scores.to_mut(), so_far, &settings.stop_ids);
        }
        let id = self.sampler.sample(&scores)?;
        let piece = self.accept(id)?;
        let log_probs = piece.id.zip(self.log_probs).map(|(id, top)| LogProbs::of(logits, id, top));
        Ok(Piece { log_probs, ..piece })
    }

    /// Likewise, given the token.
    pub fn accept(&mut self, id: u32) -> Result<Piece> {
        let (settings, tokenizer) = (self.generator.settings(), self.generator.tokenizer());
        let mut piece = Piece::default();
        if settings.stop_ids.contains(&id) {
            self.finish = Some(Finish::StopToken);
        } else {
            self.ids.push(id);
            self.decoded.iter_mut().for_each(|decoded| decoded.push(id));
            piece.text = self.detokenizer.push(tokenizer, id)?;
            (piece.id, self.finish) = (Some(id), self.limit());
        }
        if self.finish.is_some() {
            piece.text += &self.detokenizer.held(tokenizer)?;
        }
        if let Some(tidier) = &mut self.tidier {
            tidier.pass(&mut piece.text, self.finish.is_some());
        }
        if self.stops.pass(&mut piece.text, self.finish.is_some()) {
            self.finish = Some(Finish::StopString);
        }
        Ok(piece)
    }
}

/// Turns tokens into text one at a time, holding back a character until all its bytes have come.
struct Detokenizer {
    /// Tokens already given out, which decide how the next ones begin, then the held ones.
    window: Vec<u32>,
    given: usize,
    special: bool,
}

impl Detokenizer {
    fn after(prompt: &[u32], special: bool) -> Detokenizer {
        let window = prompt[prompt.len().saturating_sub(8)..].to_vec();
        Detokenizer { given: window.len(), window, special }
    }

    fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> Result<String> {
        self.window.push(id);
        let text = self.held(tokenizer)?;
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.window.drain(..self.given);
        self.given = self.window.len();
        Ok(text)
    }

    /// The text that has not been given out. Bytes that form no character show as U+FFFD.
    fn held(&self, tokenizer: &Tokenizer) -> Result<String> {
        let (given, held) = self.window.split_at(self.given);
        let decode = |ids| tokenizer.decode_with(ids, self.special);
        match decode(&self.window)?.strip_prefix(&decode(given)?) {
            Some(rest) => Ok(rest.to_owned()),
            // A stray byte can turn the bytes before it into replacement characters.
            None => decode(held),
        }
    }
}

/// Drops the spaces that some tokenizers leave before punctuation, holding back text that may come to lose one.
#[derive(Default)]
struct Tidier {
    held: String,
}

impl Tidier {
    const LOOSE: [&str; 10] = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];

    fn pass(&mut self, text: &mut String, is_last: bool) {
        text.insert_str(0, &std::mem::take(&mut self.held));
        let settled = text.trim_end_matches([' ', '\'', 'n', 'v', 'r']).len();
        if let Some(at) = text[settled..].find(' ').filter(|_| !is_last) {
            self.held = text.split_off(settled + at);
        }
        for loose in Self::LOOSE {
            *text = text.replace(loose, loose.trim());
        }
    }
}

/// Holds back text for as long as it may be the start of a stop string.
struct Stops {
    strings: Vec<String>,
    held: String,
}

impl Stops {
    /// Replaces new text by what may be given out, and says whether a stop string has come.
    fn pass(&mut self, text: &mut String, is_last: bool) -> bool {
        text.insert_str(0, &std::mem::take(&mut self.held));
        if let Some(at) = self.strings.iter().filter_map(|stop| text.find(stop)).min() {
            text.truncate(at);
            return true;
        }
        let begins = |&at: &usize| self.strings.iter().any(|stop| stop.starts_with(&text[at..]));
        if let Some(at) = text.char_indices().map(|it| it.0).find(begins).filter(|_| !is_last) {
            self.held = text.split_off(at);
        }
        false
    }
}

#[test]
fn stop_strings_are_found_across_pieces() {
    let passed = |pieces: &[&str]| {
        let mut stops = Stops { strings: vec!["aab".into(), "é!".into()], held: String::new() };
        let pass = |(index, piece): (usize, &&str)| {
            let mut text = piece.to_string();
            if stops.pass(&mut text, index + 1 == pieces.len()) { text + "|" } else { text }
        };
        pieces.iter().enumerate().map(pass).collect::<Vec<_>>()
    };
    assert_eq!(passed(&["xa", "a", "a", "by"]), ["x", "", "a", "|"]);
    assert_eq!(passed(&["é", "?é", "a"]), ["", "é?", "éa"]);
    assert_eq!(passed(&["1é!aab"]), ["1|"]);
}

#[test]
fn spaces_are_tidied_however_the_text_is_divided() {
    let text = "I do n't , they 've ' a  ' s' n ' t é ! We 're n";
    for (at, _) in text.char_indices() {
        let (mut tidier, mut parts) =
            (Tidier::default(), [&text[..at], &text[at..]].map(String::from));
        tidier.pass(&mut parts[0], false);
        tidier.pass(&mut parts[1], true);
        assert_eq!(parts.concat(), "I don't, they've'a's'n't é! We're n", "at {at}");
    }
}
