//! A reranker that reads a query and a document in a chat template.

use std::sync::OnceLock;

use serde::Deserialize;

use super::{Encoded, Encoder};
use crate::{
    ChatOptions, GenerateSettings, Message, Result,
    chat::{literal::Guard, template},
    engine::generator::kept,
};

#[derive(Deserialize)]
pub(super) struct Conversation {
    settings: GenerateSettings,
    /// The system's turn.
    instruction: Option<String>,
    #[serde(skip)]
    guard: OnceLock<Guard>,
}

impl Conversation {
    /// The longer text is cut until all fits, so that the template's end stays. Both stay text.
    pub fn encode(&self, encoder: &Encoder, texts: [&str; 2]) -> Result<Encoded> {
        let (Conversation { settings, instruction, guard }, starts) =
            (self, [encoder.start(texts[0])?, encoder.start(texts[1])?]);
        let mut counts = starts.each_ref().map(|it| it.tokens.len().min(encoder.max_length));
        loop {
            let [query, document] =
                [0, 1].map(|at| match starts[at].tokens.get_offsets().get(counts[at]) {
                    Some(&(end, _)) => &texts[at][..texts[at].floor_char_boundary(end)],
                    None => texts[at],
                });
            let turns = instruction
                .iter()
                .map(Message::system)
                .chain([Message::new("query", query), Message::new("document", document)]);
            let mut variables = ChatOptions::default().variables(settings, &Vec::from_iter(turns));
            let marks = kept(guard, || Guard::new(&encoder.tokenizer, settings))?
                .protect(&mut variables)?;
            let ids = marks.encode(&encoder.tokenizer, &template::render(settings, variables)?)?;
            if ids.len() <= encoder.max_length || counts == [0; 2] {
                let is_cut = query.len() + document.len() < texts[0].len() + texts[1].len();
                return encoder.check(&ids).map(|()| Encoded {
                    first: ids.len(),
                    spans: vec![None; ids.len()],
                    ids,
                    is_cut,
                });
            }
            for _ in encoder.max_length..ids.len() {
                let longer = usize::from(counts[1] >= counts[0]);
                counts[longer] = counts[longer].saturating_sub(1);
            }
        }
    }
}
