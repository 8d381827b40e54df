//! Just enough protobuf to write small models.

use zmlc::prelude::*;

/// A message's bytes. Joining two gives one with the fields of both.
#[derive(Clone, Default)]
pub struct Message(pub Vec<u8>);

impl Message {
    fn varint(mut self, value: u64) -> Message {
        let more = value >> 7 > 0;
        self.0.push(value as u8 & 0x7f | u8::from(more) << 7);
        if more { self.varint(value >> 7) } else { self }
    }

    pub fn int(self, field: u64, value: i64) -> Message {
        self.varint(field << 3).varint(value as u64)
    }

    pub fn bytes(self, field: u64, content: impl AsRef<[u8]>) -> Message {
        let mut message = self.varint(field << 3 | 2).varint(content.as_ref().len() as u64);
        message.0.extend(content.as_ref());
        message
    }

    pub fn each(self, field: u64, items: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Message {
        items.into_iter().fold(self, |message, item| message.bytes(field, item))
    }

    /// Of a node: one more attribute, whose value is in `value`.
    pub fn with(self, name: &str, value: Message) -> Message {
        self.bytes(5, value.bytes(1, name))
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub fn message() -> Message {
    Message::default()
}

pub const FLOAT: i64 = 1;
pub const UINT8: i64 = 2;
pub const INT64: i64 = 7;

/// From `y = Add x w`. It is named after its first output, in capitals.
pub fn node(text: &str) -> Message {
    let (outputs, call) = text.split_once(" = ").unwrap();
    let mut words = call.split(' ');
    let (domain, operator) =
        words.next().map(|it| it.rsplit_once('.').unwrap_or(("", it))).unwrap();
    let name = outputs.split(' ').next().unwrap().to_uppercase();
    message()
        .each(1, words)
        .each(2, outputs.split(' '))
        .bytes(3, name)
        .bytes(4, operator)
        .bytes(7, domain)
}

/// Each of `sizes` is a number, a name, or `?`.
pub fn value(name: &str, data_type: i64, sizes: &str) -> Message {
    let dim = |size: &str| match size.parse() {
        Ok(size) => message().int(1, size),
        Err(_) => message().each(2, (size != "?").then_some(size)),
    };
    let shape = message().each(1, sizes.split_whitespace().map(dim));
    message()
        .bytes(1, name)
        .bytes(2, message().bytes(1, message().int(1, data_type).bytes(2, shape)))
}

/// A tensor without its data.
pub fn header(name: &str, data_type: i64, sizes: impl IntoIterator<Item = usize>) -> Message {
    sizes
        .into_iter()
        .fold(message(), |it, size| it.int(1, size as i64))
        .int(2, data_type)
        .bytes(8, name)
}

pub fn tensor(name: &str, array: &Array) -> Message {
    let data_type = if array.dtype() == DType::F32 { FLOAT } else { INT64 };
    header(name, data_type, array.shape().sizes()).bytes(9, array.bytes())
}

/// An f32 tensor whose data is in another file.
pub fn external(name: &str, sizes: &[usize], location: &str, offset: usize) -> Message {
    let pairs = [("location", location.to_owned()), ("offset", offset.to_string())];
    let pairs = pairs.map(|(key, value)| message().bytes(1, key).bytes(2, value));
    header(name, FLOAT, sizes.iter().copied()).each(13, pairs).int(14, 1)
}

pub fn graph(
    inputs: &[Message],
    initializers: &[Message],
    nodes: &[Message],
    outputs: &str,
) -> Message {
    let outputs = outputs.split(' ').map(|name| message().bytes(1, name));
    message().each(1, nodes).each(5, initializers).each(11, inputs).each(12, outputs)
}

pub fn model_of(graph: Message, opset: i64) -> Message {
    message().int(1, 10).bytes(7, graph).bytes(8, message().int(2, opset))
}

pub fn model(
    inputs: &[Message],
    initializers: &[Message],
    nodes: &[&str],
    outputs: &str,
) -> Message {
    model_of(
        graph(inputs, initializers, &Vec::from_iter(nodes.iter().copied().map(node)), outputs),
        18,
    )
}
