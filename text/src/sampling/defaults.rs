use serde::{Deserialize, Serialize};

/// How a model's makers say that it should generate, under the names of transformers' `generation_config.json`.
///
/// Whatever [`GenerateOptions`](crate::GenerateOptions) sets takes the place of the same here. The first eight count only when sampling.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct GenerateDefaults {
    /// See [`GenerateOptions::sample`](crate::GenerateOptions::sample).
    pub temperature: Option<f64>,
    /// Sampling keeps this many of the best tokens.
    pub top_k: Option<usize>,
    /// Sampling keeps the fewest best tokens whose probabilities reach this.
    pub top_p: Option<f64>,
    /// Sampling keeps the tokens that have this share of the best one's probability.
    pub min_p: Option<f64>,
    /// Before top-k, sampling keeps the best of 100 tokens that add up to at most this share of their entropy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_h: Option<f64>,
    /// After min-p, sampling keeps the tokens whose surprise is nearest to the entropy, until their probabilities reach this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub typical_p: Option<f64>,
    /// Then it keeps the tokens that have at least this probability.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub epsilon_cutoff: Option<f64>,
    /// Likewise, with a limit that falls as the entropy grows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eta_cutoff: Option<f64>,
    /// Weakens the tokens so far.
    pub repetition_penalty: Option<f64>,
    /// No run of this many tokens comes twice, counting the prompt's.
    pub no_repeat_ngram_size: Option<usize>,
    /// Each adds to the score of a run's last token, when the others have just come.
    pub sequence_bias: Vec<(Vec<u32>, f64)>,
    /// Runs of tokens that are never completed.
    pub bad_words_ids: Vec<Vec<u32>>,
    /// Tokens that are never chosen.
    pub suppress_tokens: Vec<u32>,
    /// Tokens that are not chosen first.
    pub begin_suppress_tokens: Vec<u32>,
    /// The token that follows a lone first one.
    pub forced_bos_token_id: Option<u32>,
    /// One of these is the last token of a text that reaches its limit.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub forced_eos_token_id: Vec<u32>,
    /// No stop token is chosen before there are this many new tokens.
    pub min_new_tokens: Option<usize>,
    /// Likewise, counting the prompt.
    pub min_length: Option<usize>,
    /// The text ends after this many new tokens.
    pub max_new_tokens: Option<usize>,
    /// Likewise, counting the prompt.
    pub max_length: Option<usize>,
    /// The text ends just before any of these.
    pub stop_strings: Vec<String>,
}

/// Its numbers come from JSON, which has no NaN.
impl Eq for GenerateDefaults {}

impl GenerateDefaults {
    /// Whether [`apply`](Self::apply) may change anything.
    pub(crate) fn has_rules(&self) -> bool {
        let counts = [self.no_repeat_ngram_size, self.min_new_tokens, self.min_length];
        let lists = [
            self.bad_words_ids.len(),
            self.suppress_tokens.len(),
            self.begin_suppress_tokens.len(),
            self.forced_eos_token_id.len(),
        ];
        counts.into_iter().flatten().chain(lists).any(|count| count > 0)
            || !self.sequence_bias.is_empty()
            || self.forced_bos_token_id.is_some()
    }

    /// Changes the scores of the token after `ids`, of which the last `new` were generated. `is_last` says whether no other may follow it.
    pub(crate) fn apply(
        &self,
        scores: &mut [f32],
        (ids, new, is_last): (&[u32], usize, bool),
        stops: &[u32],
    ) {
        let completing = |run: &[u32]| {
            let (&last, before) = run.split_last()?;
            ids.ends_with(before).then_some(last as usize)
        };
        for (run, bias) in &self.sequence_bias {
            completing(run)
                .and_then(|id| scores.get_mut(id))
                .into_iter()
                .for_each(|it| *it += *bias as f32);
        }
        let forced = self.forced_bos_token_id.filter(|_| ids.len() == 1);
        let first = usize::from(self.forced_bos_token_id.is_some() && ids.len() == new + 1);
        let is_short =
            self.min_new_tokens.map_or(Some(ids.len()) < self.min_length, |least| new < least);

        let size = self.no_repeat_ngram_size.filter(|&size| size > 0);
        let runs = size.into_iter().flat_map(|size| ids.windows(size));
        let is_stop = |run: &&[u32]| matches!(run, [id] if stops.contains(id));
        let runs =
            runs.chain(self.bad_words_ids.iter().map(Vec::as_slice).filter(|it| !is_stop(it)));
        let lists = [
            (&self.suppress_tokens[..], true),
            (&self.begin_suppress_tokens, new == first),
            (stops, is_short),
        ];
        let listed = lists.into_iter().filter(|it| it.1).flat_map(|it| it.0).map(|&id| id as usize);
        for id in runs.filter_map(completing).chain(listed) {
            scores.get_mut(id).into_iter().for_each(|score| *score = f32::NEG_INFINITY);
        }
        let ends = &self.forced_eos_token_id[..];
        if let forced @ [_, ..] = if is_last && !ends.is_empty() { ends } else { forced.as_slice() }
        {
            (0..).zip(scores).for_each(|(id, it)| {
                *it = if forced.contains(&id) { 0.0 } else { f32::NEG_INFINITY }
            });
        }
    }
}
