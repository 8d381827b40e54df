//! From tokens to text that is certain: whole characters, tidied spaces, and nothing of a stop string.

use crate::{Result, Tokenizer};

/// Turns tokens into text one at a time, holding back a character until all its bytes have come.
pub(super) struct Detokenizer {
    /// Tokens already given out, which decide how the next ones begin, then the held ones.
    window: Vec<u32>,
    given: usize,
    special: bool,
}

impl Detokenizer {
    pub fn after(prompt: &[u32], special: bool) -> Detokenizer {
        let window = prompt[prompt.len().saturating_sub(8)..].to_vec();
        Detokenizer { given: window.len(), window, special }
    }

    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> Result<String> {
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
    pub fn held(&self, tokenizer: &Tokenizer) -> Result<String> {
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
pub(super) struct Tidier {
    held: String,
}

impl Tidier {
    const LOOSE: [&str; 10] = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];

    pub fn pass(&mut self, text: &mut String, is_last: bool) {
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
pub(super) struct Stops {
    strings: Vec<String>,
    held: String,
}

impl Stops {
    pub fn new(strings: Vec<String>) -> Stops {
        Stops { strings, held: String::new() }
    }

    /// Replaces new text by what may be given out, and says whether a stop string has come.
    pub fn pass(&mut self, text: &mut String, is_last: bool) -> bool {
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
