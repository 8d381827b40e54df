//! Answers that are messages on several channels, as gpt-oss's are, in the form that other models' have.

use crate::{Result, Tokenizer};

/// A header has fewer tokens. More are text.
const LONGEST: usize = 128;

pub(super) struct Channels {
    /// The tokens that start a message's text, and end it.
    marks: [u32; 2],
    /// The tokens of the header that is being written.
    header: Option<Vec<u32>>,
    /// What ends the open message.
    closing: &'static str,
}

/// What a token adds.
pub(super) enum Passed {
    /// These tokens' text.
    Tokens(Vec<u32>),
    /// Whatever text is held back, and then this.
    Tag(String),
}

impl Channels {
    /// For a prompt that ends in a header. If the answer is to be `direct`, this opens the final message.
    pub fn after(
        tokenizer: &Tokenizer,
        prompt: &mut Vec<u32>,
        direct: bool,
    ) -> Result<Option<Channels>> {
        let [Some(start), Some(message), Some(end)] =
            ["<|start|>", "<|message|>", "<|end|>"].map(|it| tokenizer.id_of(it))
        else {
            return Ok(None);
        };
        if prompt.iter().rfind(|&&id| id == start || id == message) != Some(&start) {
            return Ok(None);
        }
        if direct {
            prompt.extend(tokenizer.encode_bare("<|channel|>final<|message|>")?);
            return Ok(None);
        }
        Ok(Some(Channels { marks: [message, end], header: Some(Vec::new()), closing: "" }))
    }

    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> Result<Passed> {
        let [message, end] = self.marks;
        Ok(match &mut self.header {
            Some(header) if id == message => {
                let header = tokenizer.decode_with(header, true)?;
                let name =
                    header.split_once("to=functions.").and_then(|it| it.1.split([' ', '<']).next());
                let opening;
                (opening, self.closing) = match name {
                    Some(name) => (
                        format!(
                            "<tool_call>\n{{\"name\": {}, \"arguments\": ",
                            serde_json::json!(name)
                        ),
                        "}\n</tool_call>",
                    ),
                    None if header.contains("<|channel|>analysis") => {
                        ("<think>".into(), "</think>\n\n")
                    }
                    None => (String::new(), ""),
                };
                self.header = None;
                Passed::Tag(opening)
            }
            Some(header) => {
                header.push(id);
                Passed::Tokens(self.header.take_if(|it| it.len() > LONGEST).unwrap_or_default())
            }
            None if id == end => {
                self.header = Some(Vec::new());
                Passed::Tag(self.close().into())
            }
            None => Passed::Tokens(vec![id]),
        })
    }

    /// What a stop token adds.
    pub fn close(&mut self) -> &'static str {
        std::mem::take(&mut self.closing)
    }
}

#[test]
fn thoughts_and_calls_get_their_tags_and_headers_are_dropped() {
    let words = [
        "<|start|>",
        "<|message|>",
        "<|end|>",
        "<|channel|>",
        "assistant",
        "analysis",
        "final",
        "commentary to=functions.f",
        " json",
        "Hm",
        "{}",
    ];
    let added = (0..).zip(words).map(|(id, it)| {
        serde_json::json!({ "id": id, "content": it, "special": id < 4, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false })
    });
    let json = serde_json::json!({ "added_tokens": Vec::from_iter(added), "decoder": { "type": "Fuse" }, "model": { "type": "BPE", "vocab": {}, "merges": [] } });
    let tokenizer = Tokenizer::from_json(json.to_string().as_bytes()).unwrap();
    let text = |ids: &[u32]| {
        let mut channels = Channels::after(&tokenizer, &mut vec![0, 4], false).unwrap().unwrap();
        let each = ids.iter().map(|&id| match channels.push(&tokenizer, id).unwrap() {
            Passed::Tag(tag) => tag,
            Passed::Tokens(ids) => tokenizer.decode(&ids).unwrap(),
        });
        each.collect::<String>() + channels.close()
    };
    assert_eq!(text(&[3, 5, 1, 9, 2, 0, 4, 3, 6, 1, 10]), "<think>Hm</think>\n\n{}");
    assert_eq!(
        text(&[3, 7, 8, 1, 10]),
        "<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>"
    );
    assert_eq!(text(&[9; 130]), "Hm".repeat(130));
    assert!(Channels::after(&tokenizer, &mut vec![0, 4, 1], false).unwrap().is_none());
    let mut direct = vec![0, 4];
    assert!(Channels::after(&tokenizer, &mut direct, true).unwrap().is_none());
    assert_eq!(direct, [0, 4, 3, 6, 1]);
}
