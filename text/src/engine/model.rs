//! What all generations of one model share.

use std::fmt;

use zmlc_runtime::LoadedArtifact;

use crate::{Error, GenerateSettings, Result, Tokenizer, sampling::device::Chooser};

pub(super) struct Model {
    pub artifact: LoadedArtifact,
    /// The entry for one sequence.
    pub entry: &'static str,
    /// How many tokens it has scores for.
    pub vocabulary: usize,
    pub tokenizer: Tokenizer,
    pub settings: GenerateSettings,
    pub chooser: Option<Chooser>,
}

impl Model {
    pub fn check(&self, prompt: &[u32]) -> Result<()> {
        let (context, vocabulary) = (self.settings.context, self.vocabulary);
        match prompt.iter().find(|&&id| id as usize >= vocabulary) {
            Some(&id) => Err(Error::UnknownToken { id, vocabulary }),
            None if prompt.is_empty() => Err(Error::EmptyPrompt),
            None if prompt.len() > context => {
                Err(Error::PromptTooLong { tokens: prompt.len(), context })
            }
            None => Ok(()),
        }
    }

    /// Refuses a model that cannot guess for this one.
    pub fn check_draft(&self, draft: &Model) -> Result<()> {
        let wrong =
            |reason: String| Err(Error::WrongModel { expected: "a draft for this model", reason });
        if self.settings.decoder_start.or(draft.settings.decoder_start).is_some() {
            return wrong("both must be decoders, without an encoder".into());
        }
        // Models of one family may fill their spare ids differently.
        let differs = |&id: &u32| match [self, draft].map(|it| it.tokenizer.spelling(id)) {
            [Some(ours), Some(theirs)] => ours != theirs,
            _ => false,
        };
        match (0..self.vocabulary.min(draft.vocabulary) as u32).find(differs) {
            Some(id) => {
                let [ours, theirs] =
                    [self, draft].map(|it| it.tokenizer.spelling(id).unwrap_or_default());
                wrong(format!("its tokens differ: {id} is {theirs:?} there, and {ours:?} here"))
            }
            None => Ok(()),
        }
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("context", &self.settings.context).finish_non_exhaustive()
    }
}
