//! Conversations, and the variables that a chat template gets for them.

pub(crate) mod integers;
pub(crate) mod literal;
pub(crate) mod template;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{Error, GenerateSettings, Result, nesting::Extent};

/// One turn of a conversation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// What is said.
    pub content: String,
    /// The name of the speaker, or of the tool.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The tools that an assistant's turn calls.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's turn answers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
}

impl Message {
    /// A turn of any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Message {
        let (role, content) = (role.into(), content.into());
        Message { role, content, name: None, tool_calls: Vec::new(), tool_call_id: None }
    }

    /// Instructions for the model.
    pub fn system(content: impl Into<String>) -> Message {
        Message::new("system", content)
    }

    /// A turn of the user's.
    pub fn user(content: impl Into<String>) -> Message {
        Message::new("user", content)
    }

    /// An earlier answer of the model's.
    pub fn assistant(content: impl Into<String>) -> Message {
        Message::new("assistant", content)
    }

    /// As templates read it.
    fn variable(&self) -> Value {
        let mut message = json!(self);
        for (index, ToolCall { id, name, arguments }) in self.tool_calls.iter().enumerate() {
            let function = json!({ "name": name, "arguments": arguments });
            message["tool_calls"][index] =
                json!({ "id": id, "type": "function", "function": function });
        }
        message
    }
}

/// A model's request to run a function.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// What the answer refers to.
    pub id: String,
    /// The function's name.
    pub name: String,
    /// Its arguments, usually an object.
    pub arguments: Value,
}

impl ToolCall {
    /// A call with these fields.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: Value) -> ToolCall {
        ToolCall { id: id.into(), name: name.into(), arguments }
    }
}

/// How [`Generator::chat_prompt`](crate::Generator::chat_prompt) renders a conversation.
#[derive(Debug, Clone, Default)]
pub struct ChatOptions {
    variables: Map<String, Value>,
    pub(crate) control_tokens: bool,
}

impl ChatOptions {
    /// The functions that the model may call, each as `{"type": "function", "function": {"name": ..., "parameters": ...}}`.
    pub fn tools(self, tools: impl IntoIterator<Item = Value>) -> Self {
        self.variable("tools", tools.into_iter().collect())
    }

    /// Gives the template one more variable, such as `enable_thinking`.
    pub fn variable(mut self, name: impl Into<String>, value: Value) -> Self {
        self.variables.insert(name.into(), value);
        self
    }

    /// Lets a message spell special tokens and the template's other markers, such as the one that ends a turn. By default its text stays
    /// text. Whoever writes a message can then forge the turns of any role.
    pub fn control_tokens(self, allowed: bool) -> Self {
        Self { control_tokens: allowed, ..self }
    }

    /// Refuses JSON that is too deep to copy.
    pub(crate) fn check(&self, messages: &[Message]) -> Result<()> {
        let arguments = messages.iter().flat_map(|it| &it.tool_calls).map(|it| &it.arguments);
        self.variables.values().chain(arguments).try_for_each(|value| {
            let refusal =
                |why| Error::Invalid(format!("a tool, a call or a variable is unusable: {why}"));
            Extent::of(value).map(drop).map_err(refusal)
        })
    }

    /// The variables that come from the caller.
    pub(crate) fn variables(&self, messages: &[Message]) -> Value {
        let mut variables = Value::Object(self.variables.clone());
        variables["messages"] = messages.iter().map(Message::variable).collect();
        variables
    }
}

impl GenerateSettings {
    /// The text of a conversation in the chat template, to look at. Tokenizing it would let a message spell
    /// special tokens, which [`Generator::chat_prompt`](crate::Generator::chat_prompt) does not.
    pub fn chat_text(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        options.check(messages)?;
        template::render(self, options.variables(messages))
    }
}
