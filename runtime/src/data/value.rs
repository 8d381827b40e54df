use std::{fmt, sync::Arc};

use crate::{Array, Buffer, Element, Error, Result, data::layout::Layout, error::quoted};

/// A named tree of buffers: what a call returns, and something that another call can take.
///
/// A tuple's fields are `result0`, `result1`, ... at the top and `0`, `1`, ... below; a struct's
/// fields keep their names. Names that spell no tree, such as `a` and `a.b`, are all fields of the top. A tree with a single buffer can be used as that buffer.
pub struct Value(pub(crate) Node);

pub(crate) enum Node {
    Leaf(Buffer),
    Branch(Vec<(Arc<str>, Value)>),
}

impl Value {
    /// Groups values under names, like the fields of a struct.
    pub fn from_fields(
        fields: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value>)>,
    ) -> Value {
        Value(Node::Branch(
            fields.into_iter().map(|(name, value)| (name.as_ref().into(), value.into())).collect(),
        ))
    }

    pub(crate) fn from_layout(
        layout: &Layout,
        leaf: &mut impl FnMut(usize) -> Result<Buffer>,
    ) -> Result<Value> {
        Ok(Value(match layout {
            Layout::Leaf(index) => Node::Leaf(leaf(*index)?),
            Layout::Branch(children) => {
                let mut fields = Vec::with_capacity(children.len());
                for (name, child) in children {
                    let value = match child {
                        // Most results are flat, and a call is short enough for recursion to show.
                        Layout::Leaf(index) => leaf(*index)?.into(),
                        Layout::Branch(_) => Self::from_layout(child, leaf)?,
                    };
                    fields.push((name.clone(), value));
                }
                Node::Branch(fields)
            }
        }))
    }

    /// The name and value of each direct field. A lone buffer has none.
    pub fn fields(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        let fields = match &self.0 {
            Node::Leaf(_) => &[][..],
            Node::Branch(fields) => fields,
        };
        fields.iter().map(|(name, value)| (&**name, value))
    }

    /// Every buffer with its dotted path, in order.
    pub fn leaves(&self) -> Vec<(String, &Buffer)> {
        if let Node::Leaf(buffer) = &self.0 {
            return vec![(String::new(), buffer)];
        }
        let below = self
            .fields()
            .flat_map(|(name, value)| value.leaves().into_iter().map(move |leaf| (name, leaf)));
        let join = |name: &str, rest: String| {
            if rest.is_empty() { name.to_owned() } else { format!("{name}.{rest}") }
        };
        below.map(|(name, (rest, buffer))| (join(name, rest), buffer)).collect()
    }

    /// Borrows the field at a dotted path.
    pub fn get(&self, path: &str) -> Result<&Value> {
        if let Some((_, field)) = self.fields().find(|(name, _)| *name == path) {
            return Ok(field);
        }
        path.split('.').try_fold(self, |value, head| {
            let found = value.fields().find(|(name, _)| *name == head).map(|(_, field)| field);
            found.ok_or_else(|| {
                Error::not_found("field", head, value.fields().map(|(name, _)| name))
            })
        })
    }

    /// Removes the field at a dotted path and returns it, to keep it or to donate it.
    pub fn take(&mut self, path: &str) -> Result<Value> {
        let parts = path.split_once('.').filter(|_| self.fields().all(|(name, _)| name != path));
        let (head, rest) = parts.map_or((path, None), |(head, rest)| (head, Some(rest)));
        let at = self.fields().position(|(name, _)| name == head);
        match (&mut self.0, at, rest) {
            (Node::Branch(fields), Some(at), None) => Ok(fields.remove(at).1),
            (Node::Branch(fields), Some(at), Some(rest)) => fields[at].1.take(rest),
            _ => Err(Error::not_found("field", head, self.fields().map(|(name, _)| name))),
        }
    }

    /// Splits into exactly `N` fields: `let [logits, cache] = results.unpack()?`.
    pub fn unpack<const N: usize>(self) -> Result<[Value; N]> {
        let mismatch = (self.fields().len() != N).then(|| self.mismatch(format!("{N} fields")));
        let fields: Vec<Value> = match self.0 {
            Node::Leaf(_) => Vec::new(),
            Node::Branch(fields) => fields.into_iter().map(|(_, value)| value).collect(),
        };
        fields
            .try_into()
            .map_err(|_| mismatch.unwrap_or_else(|| unreachable!("the lengths were compared")))
    }

    /// The only buffer.
    pub fn buffer(&self) -> Result<&Buffer> {
        self.only().ok_or_else(|| self.mismatch("one buffer".into()))
    }

    /// The only buffer, owned.
    pub fn into_buffer(self) -> Result<Buffer> {
        self.buffer()?;
        match self.0 {
            Node::Leaf(buffer) => Ok(buffer),
            Node::Branch(mut fields) => fields.swap_remove(0).1.into_buffer(),
        }
    }

    /// [`Buffer::to_array`] on the only buffer.
    pub fn to_array(&self) -> Result<Array> {
        self.buffer()?.to_array()
    }

    /// [`Buffer::to_vec`] on the only buffer.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.buffer()?.to_vec()
    }

    /// [`Buffer::item`] on the only buffer.
    pub fn item<T: Element>(&self) -> Result<T> {
        self.buffer()?.item()
    }

    pub(crate) fn only(&self) -> Option<&Buffer> {
        match &self.0 {
            Node::Leaf(buffer) => Some(buffer),
            Node::Branch(fields) if fields.len() == 1 => fields[0].1.only(),
            Node::Branch(_) => None,
        }
    }

    fn mismatch(&self, expected: String) -> Error {
        let got = match &self.0 {
            Node::Leaf(buffer) => format!("one buffer, {}", buffer.shape()),
            Node::Branch(fields) if fields.is_empty() => "nothing".to_owned(),
            Node::Branch(_) => {
                format!("the fields {}", quoted(self.fields().map(|(name, _)| name)))
            }
        };
        Error::Structure { expected, got }
    }
}

impl From<Buffer> for Value {
    fn from(buffer: Buffer) -> Value {
        Value(Node::Leaf(buffer))
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Node::Leaf(buffer) => buffer.fmt(f),
            Node::Branch(_) => f.debug_map().entries(self.fields()).finish(),
        }
    }
}
