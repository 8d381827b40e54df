//! Keeping text that goes through a chat template from becoming special tokens.
//!
//! Wherever a string could spell one, alone or with what follows it, a mark is put between its
//! letters. The template copies the marks, and the tokenizer drops them once it has looked for special tokens.

use std::collections::HashSet;

use aho_corasick::AhoCorasick;
use serde_json::Value;

use crate::{Error, Result, Tokenizer};

/// Unicode keeps these for a program's own use.
const MARKS: std::ops::RangeInclusive<char> = '\u{fdd0}'..='\u{fdef}';

pub(crate) fn is_mark(letter: char) -> bool {
    MARKS.contains(&letter)
}

/// The special tokens of one tokenizer.
pub(crate) struct Guard {
    names: AhoCorasick,
    /// Every start of a name.
    starts: HashSet<String>,
}

impl Guard {
    pub fn new(tokenizer: &Tokenizer) -> Result<Guard> {
        let names = AhoCorasick::new(tokenizer.special_names());
        let starts = tokenizer
            .special_names()
            .flat_map(|name| name.char_indices().skip(1).map(|(at, _)| name[..at].to_owned()));
        let names = names.map_err(|error| Error::Tokenizer(error.to_string()))?;
        Ok(Guard { names, starts: starts.collect() })
    }

    /// Marks every string in `variables`, and gives the mark if any needed it.
    pub fn protect(&self, variables: &mut Value) -> Result<Option<char>> {
        let mut used = HashSet::new();
        each_string(variables, &mut |text| used.extend(text.chars().filter(|&it| is_mark(it))));
        let mark = MARKS.into_iter().find(|mark| !used.contains(mark)).ok_or_else(|| {
            Error::Invalid("the messages hold all of the noncharacters U+FDD0 to U+FDEF".into())
        })?;
        let mut changed = false;
        each_string(variables, &mut |text| changed |= self.mark(text, mark));
        Ok(changed.then_some(mark))
    }

    fn mark(&self, text: &mut String, mark: char) -> bool {
        // After the first letter of a name, which leaves the text's ends for a template to trim.
        let second = |at: usize| text.ceil_char_boundary(at + 1);
        let mut cuts: Vec<usize> =
            self.names.find_overlapping_iter(text.as_str()).map(|it| second(it.start())).collect();
        for end in [text.len(), text.trim_end().len()] {
            let near = end.saturating_sub(self.names.max_pattern_len())..end;
            let begins = |&at: &usize| text.get(at..end).is_some_and(|it| self.starts.contains(it));
            cuts.extend(near.filter(begins).map(second));
        }
        cuts.sort_unstable();
        cuts.dedup();
        if !cuts.is_empty() {
            let (starts, ends) =
                ([0].into_iter().chain(cuts.clone()), cuts.iter().copied().chain([text.len()]));
            let parts: Vec<&str> = starts.zip(ends).map(|(start, end)| &text[start..end]).collect();
            *text = parts.join(mark.encode_utf8(&mut [0; 4]));
        }
        !cuts.is_empty()
    }
}

fn each_string(value: &mut Value, visit: &mut impl FnMut(&mut String)) {
    match value {
        Value::String(text) => visit(text),
        Value::Array(items) => items.iter_mut().for_each(|item| each_string(item, visit)),
        Value::Object(fields) => {
            for (mut key, mut field) in std::mem::take(fields) {
                visit(&mut key);
                each_string(&mut field, visit);
                fields.insert(key, field);
            }
        }
        _ => {}
    }
}
