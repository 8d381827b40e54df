//! Holding generated text to a JSON schema.

use std::{
    fmt,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::Arc,
};

use llguidance::{
    Matcher, ParserFactory,
    api::{GrammarWithLexer, TopLevelGrammar},
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use serde_json::{Value, json};

use crate::{
    Error, Result, Tokenizer,
    nesting::{Extent, with_stack},
    sampling::schema,
};

/// What a continuation must look like, from [`Generator::json_schema`](crate::Generator::json_schema).
/// It serves any number of that model's generations.
#[derive(Clone)]
pub struct Constraint {
    matcher: Matcher,
    stop_ids: Arc<[u32]>,
    /// The matcher's one stop token, which comes after the model's vocabulary and stands for all of `stop_ids`.
    end: u32,
    tokenizer: Tokenizer,
    /// The tokens of the text that must come next, the last first. `None` until that is asked.
    forced: Option<Vec<u32>>,
    forces: bool,
    /// Otherwise it is a grammar for all that the model writes, with any headers of its channels.
    pub(crate) is_json: bool,
}

// A caller's constraint never changes: each sampler advances a copy of its own.
impl UnwindSafe for Constraint {}
impl RefUnwindSafe for Constraint {}

/// A model's vocabulary, arranged for finding the tokens that fit.
pub(crate) struct Vocabulary {
    factory: ParserFactory,
    stop_ids: Arc<[u32]>,
    len: u32,
    tokenizer: Tokenizer,
}

fn failed(error: impl fmt::Display) -> Error {
    // Later lines show the matcher's insides.
    Error::Schema(match error.to_string().lines().next().unwrap_or_default() {
        "NoExtensionBias" => "no text fits it".into(),
        reason => reason.into(),
    })
}

impl Vocabulary {
    pub fn new(tokenizer: &Tokenizer, len: usize, stop_ids: &[u32]) -> Result<Vocabulary> {
        let len = len as u32;
        let word = |id: u32| {
            let is_text = id < len && !tokenizer.is_special(id) && !stop_ids.contains(&id);
            let special =
                || [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{id}>").as_bytes()].concat();
            tokenizer.bytes_of(id).filter(|_| is_text).unwrap_or_else(special)
        };
        let words: Vec<Vec<u8>> = (0..=len).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(len + 1, len), &words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(failed)?;
        factory.quiet();
        Ok(Vocabulary { factory, stop_ids: stop_ids.into(), len, tokenizer: tokenizer.clone() })
    }

    pub fn json_schema(&self, schema: &Value) -> Result<Constraint> {
        self.compile(None, std::slice::from_ref(schema))
    }

    /// A grammar in llguidance's Lark, in which `@s0` is the first of `schemas`; or without one, that schema.
    pub fn compile(&self, lark: Option<&str>, schemas: &[Value]) -> Result<Constraint> {
        // Rules that refer to each other are compiled by recursion too.
        let rules = lark.map_or(0, |it| it.lines().count().min(4096) * (16 << 10));
        let stacks = schemas
            .iter()
            .map(|it| Extent::of(it).map(|it| schema::stack_for(&it)).map_err(failed));
        let stack = stacks.collect::<Result<Vec<_>>>()?.into_iter().max().unwrap_or(0);
        with_stack(stack + rules, || {
            schema::check(schemas).map_err(failed)?;
            let first = lark.map(|it| Ok(GrammarWithLexer::from_lark(it.into())));
            let grammars = first
                .into_iter()
                .chain(schemas.iter().enumerate().map(named))
                .collect::<Result<_>>()?;
            let mut matcher = Matcher::new(
                self.factory.create_parser(TopLevelGrammar { grammars, max_tokens: None }),
            );
            // A schema that nothing fits shows here.
            matcher.compute_mask().map_err(failed)?;
            let (stop_ids, tokenizer) = (self.stop_ids.clone(), self.tokenizer.clone());
            Ok(Constraint {
                matcher,
                stop_ids,
                end: self.len,
                tokenizer,
                forced: None,
                forces: true,
                is_json: lark.is_none(),
            })
        })?
    }
}

fn named((index, schema): (usize, &Value)) -> Result<GrammarWithLexer> {
    let mut schema = if *schema == true { json!({}) } else { schema.clone() };
    let fields = schema.as_object_mut().ok_or_else(|| failed("it must be an object"))?;
    // A model that may write any amount of white space sometimes writes nothing else.
    let spacing =
        json!({ "item_separator": ", ?", "key_separator": ": ?", "whitespace_flexible": false });
    fields.insert("x-guidance".into(), spacing);
    Ok(GrammarWithLexer {
        name: Some(format!("s{index}")),
        ..GrammarWithLexer::from_json_schema(schema)
    })
}

impl Constraint {
    /// A copy that shares no state, and so no limit, with this one.
    pub(crate) fn apart(&self) -> Constraint {
        Constraint { matcher: self.matcher.deep_clone(), ..self.clone() }
    }

    /// The next token, where only one text can follow. That gets the tokens that the tokenizer would give it, but for the last, which may reach further.
    pub(crate) fn forced(&mut self) -> Option<u32> {
        let Constraint { matcher, stop_ids, end, tokenizer, forced, forces, .. } = self;
        forces.then_some(())?;
        let find = || {
            // A text that is too long to look through at once would leave the matcher failed.
            let mut probe = matcher.clone();
            let bytes = probe.compute_ff_bytes();
            *forces = !probe.is_error();
            let text = bytes.utf8_chunks().next().map_or("", |it| it.valid());
            let (mut ids, mut rest) = (tokenizer.encode_within_text(text), text.as_bytes());
            let mut spells = |id: &u32| {
                let is_text = id < end && !tokenizer.is_special(*id) && !stop_ids.contains(id);
                let after = tokenizer
                    .bytes_of(*id)
                    .filter(|_| is_text)
                    .and_then(|it| rest.strip_prefix(&it[..]));
                after.is_some_and(|after| {
                    std::mem::replace(&mut rest, after).len() > after.len() && !after.is_empty()
                })
            };
            ids.truncate(ids.iter().take_while(|id| spells(id)).count());
            ids.into_iter().rev().collect()
        };
        forced.get_or_insert_with(find).last().copied()
    }

    /// A bit for each token of the vocabulary that may come next. A [forced](Self::forced) one is alone, if it `is_possible`.
    pub(crate) fn allowed(
        &mut self,
        vocabulary: usize,
        is_possible: impl Fn(usize) -> bool,
    ) -> Result<Vec<u32>> {
        if vocabulary != self.end as usize {
            return Err(failed("it was made for another model"));
        }
        if let Some(id) = self.forced().map(|it| it as usize).filter(|&id| is_possible(id)) {
            return Ok((0..vocabulary.div_ceil(32))
                .map(|at| u32::from(at == id / 32) << (id % 32))
                .collect());
        }
        let mut allowed = self.matcher.compute_mask_or_eos().map_err(failed)?;
        if allowed.is_allowed(self.end) {
            self.stop_ids
                .iter()
                .filter(|&&id| id < self.end)
                .for_each(|&id| allowed.allow_token(id));
        }
        Ok(allowed.as_slice().into())
    }

    pub(crate) fn advance(&mut self, id: u32) -> Result<()> {
        self.forced.take_if(|rest| rest.pop() != Some(id) || rest.is_empty());
        match self.stop_ids.contains(&id) {
            true if self.is_done() => Ok(()),
            true => self.matcher.consume_token(self.end).map_err(failed),
            false => self.matcher.consume_token(id).map_err(failed),
        }
    }

    pub(crate) fn is_done(&self) -> bool {
        self.matcher.is_stopped()
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Constraint").finish_non_exhaustive()
    }
}
