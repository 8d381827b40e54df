//! The arguments of a call, and how they are matched to a program's inputs.

use std::{borrow::Cow, sync::Arc};

use zmlc_shape::Escaped;

use crate::{
    Array, Buffer, Result, Shape, Signature, Value,
    data::{
        layout::{Layout, is_positional},
        value::Node,
    },
};

/// Whatever [`Executable::call`](crate::Executable::call) accepts. It is rarely named.
///
/// | From | Meaning |
/// |---|---|
/// | `Array`, `&Array`, a scalar such as `3i32` | uploaded for this call |
/// | `&Buffer`, `&Value` | lent |
/// | `Buffer`, `Value` | moved, as a donated input must be |
/// | a tuple, `Vec`, array or slice of these | matched by position, to the groups or to all the arrays in order |
/// | [`Arg::named`], or a `Value` that came from a struct | matched by name |
pub struct Arg<'a>(Tree<'a>);

enum Tree<'a> {
    Leaf(Given<'a>),
    List(Vec<Arg<'a>>),
    Named(Vec<(Arc<str>, Arg<'a>)>),
}

/// One array of a call.
pub(crate) enum Given<'a> {
    Host(Cow<'a, Array>),
    Lent(&'a Buffer),
    Moved(Buffer),
}

impl Given<'_> {
    pub fn shape(&self) -> &Shape {
        match self {
            Given::Host(array) => array.shape(),
            Given::Lent(buffer) => buffer.shape(),
            Given::Moved(buffer) => buffer.shape(),
        }
    }

    pub fn buffer(&self) -> Option<&Buffer> {
        match self {
            Given::Host(_) => None,
            Given::Lent(buffer) => Some(buffer),
            Given::Moved(buffer) => Some(buffer),
        }
    }

    pub fn lend(&self) -> Given<'_> {
        match self {
            Given::Host(array) => Given::Host(Cow::Borrowed(array)),
            Given::Lent(buffer) => Given::Lent(buffer),
            Given::Moved(buffer) => Given::Lent(buffer),
        }
    }

    pub fn to_array(&self) -> Result<Array> {
        match self {
            Given::Host(array) => Ok(Array::clone(array)),
            Given::Lent(buffer) => buffer.to_array(),
            Given::Moved(buffer) => buffer.to_array(),
        }
    }
}

impl<'a> Arg<'a> {
    /// Arguments by name, in any order. A name may be a dotted path.
    pub fn named(
        fields: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Arg<'a>>)>,
    ) -> Arg<'a> {
        Arg(Tree::Named(
            fields.into_iter().map(|(name, arg)| (name.as_ref().into(), arg.into())).collect(),
        ))
    }

    pub(crate) fn leaf(given: Given<'a>) -> Arg<'a> {
        Arg(Tree::Leaf(given))
    }

    /// The same arguments, with none of them moved.
    pub(crate) fn lend(&self) -> Arg<'_> {
        Arg(match &self.0 {
            Tree::Leaf(given) => Tree::Leaf(given.lend()),
            Tree::List(items) => Tree::List(items.iter().map(Arg::lend).collect()),
            Tree::Named(fields) => {
                Tree::Named(fields.iter().map(|(name, arg)| (name.clone(), arg.lend())).collect())
            }
        })
    }

    /// One array for each input of `signature`, which the leaves of `layout` count.
    pub(crate) fn flatten(self, layout: &Layout, signature: &Signature) -> Result<Vec<Given<'a>>> {
        let wrong = |problem| signature.refusal(problem);
        let mut slots: Vec<Option<Given<'a>>> = signature.inputs().map(|_| None).collect();
        self.place(layout, "", &mut slots).map_err(wrong)?;
        let missing = |name| wrong(format!("input `{}` was not given", Escaped(name)));
        let slots = slots.into_iter().zip(signature.inputs());
        slots.map(|(slot, input)| slot.ok_or_else(|| missing(&input.name))).collect()
    }

    /// Empty groups are dropped, as they leave no trace in a signature either.
    fn list(items: impl IntoIterator<Item = Arg<'a>>) -> Arg<'a> {
        let holds_something =
            |item: &Arg<'_>| !matches!(&item.0, Tree::List(inner) if inner.is_empty());
        Arg(Tree::List(items.into_iter().filter(holds_something).collect()))
    }

    fn from_fields(fields: Vec<(Arc<str>, Arg<'a>)>) -> Arg<'a> {
        match fields.iter().all(|(name, _)| is_positional(name)) {
            true => Arg::list(fields.into_iter().map(|(_, arg)| arg)),
            false => Arg(Tree::Named(fields)),
        }
    }

    /// Puts each array into the slot of its parameter. `name` is the layout's own, empty at the root.
    pub(crate) fn place(
        self,
        layout: &Layout,
        name: &str,
        slots: &mut [Option<Given<'a>>],
    ) -> Result<(), String> {
        let miscount = |given: usize| {
            let (wanted, were) = (layout.children().len(), if given == 1 { "was" } else { "were" });
            match layout {
                Layout::Leaf(_) => {
                    format!("`{}` is one array, but {given} {were} given", Escaped(name))
                }
                _ if name.is_empty() => {
                    format!("{wanted} argument(s) are needed, but {given} {were} given")
                }
                _ => format!("`{}` has {wanted} fields, but {given} {were} given", Escaped(name)),
            }
        };
        match (self.0, layout, layout.children()) {
            (Tree::Leaf(given), Layout::Leaf(index), _) => match slots[*index].replace(given) {
                None => Ok(()),
                Some(_) => Err(format!("`{}` was given twice", Escaped(name))),
            },
            (Tree::List(items), Layout::Branch(_), children) if items.len() == children.len() => {
                items
                    .into_iter()
                    .zip(children)
                    .try_for_each(|(item, (name, child))| item.place(child, name, slots))
            }
            (Tree::List(mut items), _, _) if items.len() == 1 => {
                items.swap_remove(0).place(layout, name, slots)
            }
            // Names such as `input.1` and `input.3` spell a group that nobody meant.
            (Tree::List(items), _, _)
                if name.is_empty()
                    && items.len() == slots.len()
                    && items.iter().all(|item| matches!(item.0, Tree::Leaf(_))) =>
            {
                let mut items = items.into_iter().enumerate();
                items.try_for_each(|(index, item)| item.place(&Layout::Leaf(index), name, slots))
            }
            // A lone struct or tuple parameter may be given without a tuple around it.
            (Tree::Named(fields), _, [(inner, only @ Layout::Branch(_))])
                if fields.iter().all(|(field, _)| layout.get(field).is_none()) =>
            {
                Arg(Tree::Named(fields)).place(only, inner, slots)
            }
            (Tree::Named(fields), _, _) => {
                fields.into_iter().try_for_each(|(field, arg)| match layout.get(&field) {
                    Some(child) => arg.place(child, &field, slots),
                    None if name.is_empty() => {
                        Err(format!("there is no input `{}`", Escaped(&field)))
                    }
                    None => Err(format!("`{}` has no field `{}`", Escaped(name), Escaped(&field))),
                })
            }
            (tree @ Tree::Leaf(_), _, [(inner, only)])
            | (tree, _, [(inner, only @ Layout::Branch(_))]) => Arg(tree).place(only, inner, slots),
            (Tree::List(items), _, _) => Err(miscount(items.len())),
            (Tree::Leaf(_), _, _) => Err(miscount(1)),
        }
    }
}

impl<'a> From<&'a Array> for Arg<'a> {
    fn from(array: &'a Array) -> Self {
        Arg(Tree::Leaf(Given::Host(Cow::Borrowed(array))))
    }
}

impl From<Array> for Arg<'_> {
    fn from(array: Array) -> Self {
        Arg(Tree::Leaf(Given::Host(Cow::Owned(array))))
    }
}

macro_rules! from_scalars {
    ($($type:ty),*) => {$(
        impl From<$type> for Arg<'_> {
            fn from(value: $type) -> Self {
                Array::scalar(value).into()
            }
        }
    )*};
}
from_scalars!(bool, i8, i16, i32, i64, u8, u16, u32, u64, crate::f16, crate::bf16, f32, f64);

impl<'a> From<&'a Buffer> for Arg<'a> {
    fn from(buffer: &'a Buffer) -> Self {
        Arg(Tree::Leaf(Given::Lent(buffer)))
    }
}

impl From<Buffer> for Arg<'_> {
    fn from(buffer: Buffer) -> Self {
        Arg(Tree::Leaf(Given::Moved(buffer)))
    }
}

impl<'a> From<&'a Value> for Arg<'a> {
    fn from(value: &'a Value) -> Self {
        match (&value.0, value.only()) {
            (Node::Leaf(buffer), _) | (_, Some(buffer)) => buffer.into(),
            (Node::Branch(fields), None) => Arg::from_fields(
                fields.iter().map(|(name, field)| (name.clone(), field.into())).collect(),
            ),
        }
    }
}

impl From<Value> for Arg<'_> {
    fn from(value: Value) -> Self {
        let lone = value.only().is_some();
        match value.0 {
            Node::Leaf(buffer) => buffer.into(),
            Node::Branch(mut fields) if lone => fields.swap_remove(0).1.into(),
            Node::Branch(fields) => Arg::from_fields(
                fields.into_iter().map(|(name, field)| (name, field.into())).collect(),
            ),
        }
    }
}

impl<'a, T: Into<Arg<'a>>> From<Vec<T>> for Arg<'a> {
    fn from(items: Vec<T>) -> Self {
        Arg::list(items.into_iter().map(Into::into))
    }
}

impl<'a, T: Into<Arg<'a>>, const N: usize> From<[T; N]> for Arg<'a> {
    fn from(items: [T; N]) -> Self {
        Arg::list(items.map(Into::into))
    }
}

impl<'a> From<&'a [Array]> for Arg<'a> {
    fn from(items: &'a [Array]) -> Self {
        Arg::list(items.iter().map(Into::into))
    }
}

impl<'a> From<&'a [Buffer]> for Arg<'a> {
    fn from(items: &'a [Buffer]) -> Self {
        Arg::list(items.iter().map(Into::into))
    }
}

impl<'a, T: Into<Arg<'a>>> From<Option<T>> for Arg<'a> {
    fn from(item: Option<T>) -> Self {
        item.map_or_else(|| ().into(), Into::into)
    }
}

macro_rules! from_tuples {
    ($(($($item:ident)*))*) => {$(
        impl<'a, $($item: Into<Arg<'a>>),*> From<($($item,)*)> for Arg<'a> {
            #[allow(non_snake_case)]
            fn from(($($item,)*): ($($item,)*)) -> Self {
                Arg::list([$($item.into()),*])
            }
        }
    )*};
}
from_tuples!(() (A) (A B) (A B C) (A B C D) (A B C D E) (A B C D E F) (A B C D E F G) (A B C D E F G H) (A B C D E F G H I));
