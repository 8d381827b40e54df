//! Conversations, and the variables that a chat template gets for them.

pub(crate) mod integers;
pub(crate) mod literal;
pub(crate) mod template;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{Error, GenerateSettings, Picture, Result, images::Attached, nesting::Extent};

/// One turn of a conversation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// What is said.
    pub content: String,
    /// What an assistant thought before it said that. Most templates keep only the thoughts since the user's last turn.
    #[serde(default, rename = "reasoning_content", skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<String>,
    /// The name of the speaker, or of the tool.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The tools that an assistant's turn calls.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's turn answers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
    #[serde(skip)]
    pub(crate) images: Vec<Attached>,
}

impl Message {
    /// A turn of any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Message {
        let (role, content) = (role.into(), content.into());
        Message {
            role,
            content,
            reasoning: None,
            name: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
            images: Vec::new(),
        }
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

    /// The same, with an image after all that it has so far.
    pub fn and_image(mut self, image: impl Picture + 'static) -> Message {
        self.images.push(Attached(self.content.len(), std::sync::Arc::new(image)));
        self
    }

    /// The same, with more text after all that it has so far.
    pub fn and_text(mut self, text: &str) -> Message {
        self.content += text;
        self
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.content.is_empty() && self.images.is_empty()
    }

    /// As the template of these settings reads it.
    fn variable(&self, settings: &GenerateSettings) -> Value {
        let mut message = json!(self);
        if !self.images.is_empty() || settings.images.as_ref().is_some_and(|it| it.needs_parts) {
            let (mut parts, mut start) = (Vec::new(), 0);
            for image in self.images.iter().map(Some).chain([None]) {
                let end =
                    image.map_or(self.content.len(), |it| self.content.floor_char_boundary(it.0));
                parts.extend(
                    (start < end || self.images.is_empty())
                        .then(|| json!({ "type": "text", "text": self.content[start..end] })),
                );
                parts.extend(image.map(|_| json!({ "type": "image" })));
                start = end;
            }
            message["content"] = parts.into();
        } else if self.role == "assistant"
            && settings.has_channels()
            && let Some((thought, answer)) =
                self.content.strip_prefix("<think>").and_then(|it| it.split_once("</think>"))
        {
            (message["thinking"], message["content"]) =
                (thought.into(), answer.trim_start().into());
        }
        if let Some(thought) = self.reasoning.as_deref().filter(|_| settings.has_channels()) {
            // Such a template refuses a call that comes with both a thought and a text.
            if self.tool_calls.is_empty() || self.content.is_empty() {
                message["thinking"] = thought.into();
            }
        }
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
    pub(crate) fn variables(&self, settings: &GenerateSettings, messages: &[Message]) -> Value {
        let mut variables = Value::Object(self.variables.clone());
        let mut turns = Vec::from_iter(messages.iter().map(|it| it.variable(settings)));
        // Phi-4's template finds the tools in its system turn, as text.
        if let Some(tools) = variables["tools"].as_array()
            && settings.chat_template.as_ref().is_some_and(|it| it.contains("message['tools']"))
        {
            if messages.first().is_none_or(|it| it.role != "system") {
                turns.insert(0, json!(Message::system("")));
            }
            turns[0]["tools"] =
                tools.iter().map(|it| it["function"].clone()).collect::<Value>().to_string().into();
        }
        variables["messages"] = turns.into();
        variables
    }
}

impl GenerateSettings {
    /// Whether an answer is messages on several channels, as gpt-oss's is. Its thoughts and calls are then given as Qwen writes them.
    pub fn has_channels(&self) -> bool {
        self.chat_template.as_ref().is_some_and(|it| it.contains("<|channel|>"))
    }

    /// The text of a conversation in the chat template, to look at. Tokenizing it would let a message spell
    /// special tokens, which [`Generator::chat_prompt`](crate::Generator::chat_prompt) does not.
    pub fn chat_text(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        options.check(messages)?;
        template::render(self, options.variables(self, messages))
    }
}
