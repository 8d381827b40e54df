//! Keeping text that goes through a chat template from becoming markers, which are the special tokens
//! and whatever other added tokens the template writes.
//!
//! Wherever a string could spell one, alone or with what follows it, a mark is put between its
//! letters. The template copies the marks, and the tokenizer drops them once it has looked for added tokens.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
};

use aho_corasick::AhoCorasick;
use serde_json::Value;
use tokenizers::{OffsetReferential, OffsetType};

use crate::{ChatOptions, Error, GenerateSettings, Message, Result, Tokenizer};

/// Unicode keeps these for a program's own use.
const MARKS: std::ops::RangeInclusive<char> = '\u{fdd0}'..='\u{fdef}';

pub(crate) fn is_mark(letter: char) -> bool {
    MARKS.contains(&letter)
}

/// The markers of one model.
pub(crate) struct Guard {
    /// Each one's name, by its id.
    markers: HashMap<u32, String>,
    all: Names,
    /// Without the tags of thoughts and calls, which an earlier answer holds and a system prompt may explain.
    framing: Names,
}

/// What tells the template's own markers from others in a rendered conversation.
pub(crate) struct Marks<'a> {
    guard: &'a Guard,
    mark: char,
}

struct Names {
    names: AhoCorasick,
    /// Every start of a name that is no mere word.
    starts: HashSet<String>,
}

impl Guard {
    pub fn new(tokenizer: &Tokenizer, settings: &GenerateSettings) -> Result<Guard> {
        let GenerateSettings { chat_template, tool_template, bos_token, eos_token, .. } = settings;
        let sources = chat_template.iter().chain(tool_template).chain([bos_token, eos_token]);
        let sources = Vec::from_iter(sources.chain(settings.special_tokens.values()));
        let written = sample_turns(settings);
        let is_marker = |id: u32, name: &str| {
            // Words and white space are also added to vocabularies, and a source has Jinja's punctuation.
            let is_named =
                name.contains(char::is_alphanumeric) && sources.iter().any(|it| it.contains(name));
            !is_wording(name)
                && (is_named || written.contains(name) || settings.stop_ids.contains(&id))
        };
        let markers: HashMap<u32, String> = tokenizer
            .added_tokens()
            .filter(|&(id, token)| token.special || is_marker(id, token.content.trim()))
            .map(|(id, token)| (id, token.content.trim().to_owned()))
            .filter(|(_, name)| !name.is_empty())
            .collect();
        let framing = markers.iter().filter(|&(&id, name)| {
            tokenizer.is_special(id)
                || !["think", "tool_call"].iter().any(|it| name.to_lowercase().contains(it))
        });
        Ok(Guard {
            all: Names::new(markers.values().collect())?,
            framing: Names::new(framing.map(|it| it.1).collect())?,
            markers,
        })
    }

    /// Marks every string in `variables`, which has `messages`.
    pub fn protect(&self, variables: &mut Value) -> Result<Marks<'_>> {
        let mut used = HashSet::new();
        each_string(variables, &mut |text| used.extend(text.chars().filter(|&it| is_mark(it))));
        let mark = MARKS.into_iter().find(|mark| !used.contains(mark)).ok_or_else(|| {
            Error::Invalid("the messages hold all of the noncharacters U+FDD0 to U+FDEF".into())
        })?;
        let mut messages = variables["messages"].take();
        each_string(variables, &mut |text| self.all.mark(text, mark));
        for message in messages.as_array_mut().into_iter().flatten() {
            let may_have_tags = matches!(message["role"].as_str(), Some("system" | "assistant"));
            let names = if may_have_tags { &self.framing } else { &self.all };
            each_string(message, &mut |text| names.mark(text, mark));
        }
        variables["messages"] = messages;
        Ok(Marks { guard: self, mark })
    }
}

/// Some short conversations in the template, which show the markers that it puts together from a role.
fn sample_turns(settings: &GenerateSettings) -> String {
    let [system, user, assistant, mut tool] =
        ["system", "user", "assistant", "tool"].map(|role| Message::new(role, "a"));
    tool.tool_call_id = Some("a".repeat(9));
    let options = ChatOptions::default();
    // A template may refuse a role, and without a system turn it may write prose of its own.
    let render = |last: &Message| {
        let turns = [&system, &user, &assistant, last].map(Message::clone);
        settings.chat_text(&turns, &options).or_else(|_| settings.chat_text(&turns[1..], &options))
    };
    [&user, &tool].into_iter().filter_map(|last| render(last).ok()).collect()
}

fn is_wording(text: &str) -> bool {
    text.chars().all(|it| it.is_alphanumeric() || it.is_whitespace() || it == '▁')
}

impl Marks<'_> {
    /// The tokens of a rendered conversation, in which only the template's own markers become theirs.
    pub fn encode(&self, tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
        let mut parts = tokenizer.split_added(text);
        if text.contains(self.mark) {
            let unmark = |part: &mut tokenizers::NormalizedString| {
                part.filter(|it| it != self.mark);
                Ok(())
            };
            parts.normalize(unmark).map_err(|error| Error::Tokenizer(error.to_string()))?;
        }
        let (words, mut ids) = (tokenizer.split_words(parts)?, Vec::new());
        for (word, (start, end), found) in
            words.get_splits(OffsetReferential::Original, OffsetType::Byte)
        {
            match found.as_deref() {
                Some([token]) if self.is_forged(token.id, text, start..end) => {
                    let words = tokenizer.split_words(word.into())?;
                    for (word, ..) in
                        words.get_splits(OffsetReferential::Original, OffsetType::None)
                    {
                        self.push_plain(tokenizer, word, &mut ids)?;
                    }
                }
                Some(tokens) => ids.extend(tokens.iter().map(|token| token.id)),
                None => self.push_plain(tokenizer, word, &mut ids)?,
            }
        }
        Ok(ids)
    }

    fn push_plain(&self, tokenizer: &Tokenizer, word: &str, ids: &mut Vec<u32>) -> Result<()> {
        let tokenize = |text: &str| tokenizer.word_tokens(text);
        for token in tokenize(word)? {
            // Some vocabularies can reach a marker from its letters.
            if self.is_marker(token.id) && word.contains(&token.value) {
                for letter in token.value.chars() {
                    ids.extend(tokenize(letter.encode_utf8(&mut [0; 4]))?.iter().map(|it| it.id));
                }
            } else {
                ids.push(token.id);
            }
        }
        Ok(())
    }

    fn is_marker(&self, id: u32) -> bool {
        self.guard.markers.contains_key(&id)
    }

    /// Whether the token that was found at `span` is a marker that the template did not spell. A normalizer
    /// can make one of other letters or drop a mark, and no mark divides a marker of one letter.
    fn is_forged(&self, id: u32, text: &str, span: Range<usize>) -> bool {
        let Some(name) = self.guard.markers.get(&id) else { return false };
        // A normalizer's offsets are not exact, so any spelling that overlaps counts.
        let from = text.floor_char_boundary(span.start.saturating_sub(name.len()));
        let near = &text[from..text.ceil_char_boundary(span.end + name.len())];
        let is_single = name.chars().count() == 1;
        !near.match_indices(name).map(|(at, _)| from + at).any(|start| {
            let end = start + name.len();
            start < span.end
                && end > span.start
                && !(is_single && text[end..].starts_with(self.mark))
        })
    }
}

impl Names {
    fn new(names: Vec<&String>) -> Result<Names> {
        let starts = names.iter().flat_map(|name| name.char_indices().map(|(at, _)| &name[..at]));
        let starts = starts.filter(|start| !is_wording(start)).map(String::from).collect();
        let names = AhoCorasick::new(names).map_err(|error| Error::Tokenizer(error.to_string()))?;
        Ok(Names { names, starts })
    }

    fn mark(&self, text: &mut String, mark: char) {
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
