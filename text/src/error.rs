/// A result whose error defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What can go wrong while generating or embedding.
#[derive(thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error(transparent)]
    Runtime(#[from] zmlc_runtime::Error),
    #[error("the artifact is not {expected}: {reason}")]
    #[non_exhaustive]
    WrongModel { expected: &'static str, reason: String },
    #[error("the tokenizer failed: {0}")]
    Tokenizer(String),
    #[error("the model has no chat template\n  help: give it plain text, without --chat")]
    NoChatTemplate,
    #[error("the chat template failed: {0}")]
    ChatTemplate(String),
    #[error("the prompt is empty")]
    EmptyPrompt,
    #[error(
        "the prompt has {tokens} tokens, but the context holds {context}\n  help: shorten it, or if the model takes more, compile it with a larger --context"
    )]
    #[non_exhaustive]
    PromptTooLong { tokens: usize, context: usize },
    #[error("token {id} is outside the model's vocabulary of {vocabulary}")]
    #[non_exhaustive]
    UnknownToken { id: u32, vocabulary: usize },
    #[error("{name} is {value}, but must be {expected}")]
    #[non_exhaustive]
    Option { name: &'static str, value: f64, expected: &'static str },
    #[error(
        "the model's scores are not finite, so its weights may be damaged, or its values too large for a 16-bit cache"
    )]
    NotFinite,
    #[error(
        "the prompt of {bytes} bytes has more tokens than the context, which holds {context}\n  help: shorten it, or if the model takes more, compile it with a larger --context"
    )]
    #[non_exhaustive]
    TextTooLong { bytes: usize, context: usize },
    #[error("the JSON schema cannot be enforced: {0}")]
    Schema(String),
    #[error("{0}")]
    Invalid(String),
    #[error("{limit} generations are running or waiting already")]
    #[non_exhaustive]
    QueueFull { limit: usize },
    #[error("the engine failed: {0}")]
    Engine(String),
    #[error(
        "the prompt has {tokens} tokens, but the memory for the cache holds {capacity}\n  help: shorten it, or allow more with --cache-memory"
    )]
    #[non_exhaustive]
    CacheTooSmall { tokens: usize, capacity: usize },
}

/// The message, since this is what a `main` that returns the error prints.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self}")
    }
}

impl From<zmlc_runtime::shapes::Error> for Error {
    fn from(error: zmlc_runtime::shapes::Error) -> Error {
        Error::Runtime(error.into())
    }
}
