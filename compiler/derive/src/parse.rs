//! Reads a struct or an enum, and its attributes.

use syn::{
    Attribute, Data, DeriveInput, Error, Expr, ExprLit, Ident, Lit, Member, Result, Token, Type,
    ext::IdentExt,
    meta::ParseNestedMeta,
    parse::{Parse, ParseStream},
    punctuated::Punctuated,
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Derive {
    Module,
    Tree,
}

pub struct Struct<'a> {
    pub input: &'a DeriveInput,
    pub config: Option<Type>,
    pub custom_load: bool,
    /// A struct has one.
    pub variants: Vec<Variant<'a>>,
}

pub struct Variant<'a> {
    /// An enum's.
    pub name: Option<&'a Ident>,
    /// What makes it the one to load.
    pub when: Option<Expr>,
    pub fields: Vec<Field<'a>>,
}

pub struct Field<'a> {
    pub member: Member,
    pub ty: &'a Type,
    pub axes: Option<Vec<AxisSpec>>,
    pub rename: Option<Expr>,
    pub tied: Option<Expr>,
    pub config: Option<Expr>,
    pub len: Option<Expr>,
    pub each: Option<Expr>,
    pub map: Option<Expr>,
    pub split: Option<Expr>,
    /// Set for fields that hold no tensors.
    pub value: Option<Expr>,
}

/// `name`, `name = size`, `_` or `_ = size`.
pub struct AxisSpec {
    pub name: Option<Ident>,
    pub size: Option<Expr>,
}

impl Parse for AxisSpec {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let name = match input.parse::<Option<Token![_]>>()? {
            Some(_) => None,
            None => Some(Ident::parse_any(input)?.unraw()),
        };
        let size = input.parse::<Option<Token![=]>>()?.map(|_| input.parse()).transpose()?;
        Ok(AxisSpec { name, size })
    }
}

fn named<'a>(attributes: &'a [Attribute], name: &'a str) -> impl Iterator<Item = &'a Attribute> {
    attributes.iter().filter(move |attribute| attribute.path().is_ident(name))
}

fn set<T>(slot: &mut Option<T>, value: T, meta: &ParseNestedMeta<'_>) -> Result<()> {
    match slot.replace(value) {
        None => Ok(()),
        Some(_) => Err(meta.error("this repeats or contradicts an earlier option")),
    }
}

impl<'a> Struct<'a> {
    pub fn new(input: &'a DeriveInput, derive: Derive) -> Result<Self> {
        let (mut config, mut custom_load) = (None, None);
        for attribute in named(&input.attrs, "module").filter(|_| derive == Derive::Module) {
            attribute.parse_nested_meta(|meta| {
                match meta.path.get_ident().map(Ident::to_string).as_deref() {
                    Some("config") => set(&mut config, meta.value()?.parse()?, &meta),
                    Some("custom_load") => set(&mut custom_load, (), &meta),
                    _ => Err(meta.error("a struct takes `config = Type` or `custom_load`")),
                }
            })?;
        }
        if let Some(misplaced) =
            named(&input.attrs, "axes").chain(named(&input.attrs, "tree")).next()
        {
            return Err(Error::new_spanned(misplaced, "this belongs on a field"));
        }
        let variants = match &input.data {
            Data::Struct(data) => {
                vec![Variant { name: None, when: None, fields: Field::all(&data.fields, derive)? }]
            }
            Data::Enum(data) if !data.variants.is_empty() => {
                let loads = derive == Derive::Module && custom_load.is_none();
                let each = data.variants.iter().zip(1..).map(|(it, number)| {
                    Variant::new(it, derive, loads && number < data.variants.len())
                });
                each.collect::<Result<_>>()?
            }
            _ => {
                return Err(Error::new_spanned(
                    &input.ident,
                    format!(
                        "`{derive:?}` can be derived only for a struct, or an enum with variants"
                    ),
                ));
            }
        };
        if let Some(field) = variants
            .iter()
            .flat_map(|it| &it.fields)
            .find(|field| custom_load.is_some() && field.shapes_loading())
        {
            return Err(Error::new_spanned(
                &field.member,
                "with `custom_load`, a field takes only `skip`, `rename` and `flatten`",
            ));
        }
        Ok(Struct { input, config, custom_load: custom_load.is_some(), variants })
    }

    pub fn fields(&self) -> impl Iterator<Item = &Field<'a>> {
        self.variants.iter().flat_map(|it| &it.fields)
    }
}

impl<'a> Variant<'a> {
    fn new(source: &'a syn::Variant, derive: Derive, needs_condition: bool) -> Result<Self> {
        let (mut when, mut fields) = (None, Field::all(&source.fields, derive)?);
        for attribute in named(&source.attrs, "module").filter(|_| derive == Derive::Module) {
            attribute.parse_nested_meta(|meta| match meta.path.is_ident("when") {
                true => set(&mut when, meta.value()?.parse()?, &meta),
                false => Err(meta.error("a variant takes `when = condition`")),
            })?;
        }
        if when.is_some() != needs_condition {
            return Err(Error::new_spanned(
                &source.ident,
                "each variant but the last needs `#[module(when = condition)]`, and the last takes none",
            ));
        }
        if let [only @ Field { member: Member::Unnamed(_), rename: None, value: None, .. }] =
            &mut fields[..]
        {
            only.rename = Some(syn::parse_quote!(""));
        }
        Ok(Variant { name: Some(&source.ident), when, fields })
    }
}

impl<'a> Field<'a> {
    fn all(fields: &'a syn::Fields, derive: Derive) -> Result<Vec<Self>> {
        fields
            .iter()
            .zip(fields.members())
            .map(|(field, member)| Field::new(field, member, derive))
            .collect()
    }

    fn new(source: &'a syn::Field, member: Member, derive: Derive) -> Result<Self> {
        let mut field = Field {
            member,
            ty: &source.ty,
            axes: None,
            rename: None,
            tied: None,
            config: None,
            len: None,
            each: None,
            map: None,
            split: None,
            value: None,
        };
        for attribute in named(&source.attrs, "axes").filter(|_| derive == Derive::Module) {
            if field.axes.replace(axes(attribute)?).is_some() {
                return Err(Error::new_spanned(attribute, "a field takes one `#[axes]`"));
            }
        }
        for attribute in
            named(&source.attrs, if derive == Derive::Module { "module" } else { "tree" })
        {
            attribute.parse_nested_meta(|meta| field.option(&meta, derive))?;
        }
        if field.value.is_some() && (field.shapes_loading() || field.rename.is_some()) {
            return Err(Error::new_spanned(
                &field.member,
                "a `skip` or `value` field holds no weights, so it takes no other option",
            ));
        }
        if field.each.is_some() && (field.len.is_some() || field.config.is_some()) {
            return Err(Error::new_spanned(
                &field.member,
                "`each` gives both the number of items and their configs",
            ));
        }
        Ok(field)
    }

    fn option(&mut self, meta: &ParseNestedMeta<'_>, derive: Derive) -> Result<()> {
        let name = meta.path.get_ident().map(Ident::to_string).unwrap_or_default();
        let slot = match (name.as_str(), derive) {
            ("skip", _) => return set(&mut self.value, syn::parse_quote!(::core::default::Default::default()), meta),
            ("flatten", _) => return set(&mut self.rename, syn::parse_quote!(""), meta),
            ("rename", _) => &mut self.rename,
            (_, Derive::Tree) => return Err(meta.error("a field takes `skip`, `rename` or `flatten`")),
            ("tied", _) => &mut self.tied,
            ("config", _) => &mut self.config,
            ("len", _) => &mut self.len,
            ("each", _) => &mut self.each,
            ("map", _) => &mut self.map,
            ("split", _) => &mut self.split,
            ("value", _) => &mut self.value,
            _ => return Err(meta.error("a field takes `rename`, `flatten`, `tied`, `len`, `each`, `config`, `map`, `split`, `value` or `skip`")),
        };
        set(slot, meta.value()?.parse()?, meta)
    }

    fn shapes_loading(&self) -> bool {
        self.axes.is_some()
            || [&self.tied, &self.config, &self.len, &self.each, &self.map, &self.split]
                .iter()
                .any(|option| option.is_some())
    }

    /// The field's segment in dotted paths.
    pub fn name(&self) -> String {
        match (&self.rename, &self.member) {
            (Some(Expr::Lit(ExprLit { lit: Lit::Str(name), .. })), _) => name.value(),
            (_, Member::Named(name)) => name.unraw().to_string(),
            (_, Member::Unnamed(index)) => index.index.to_string(),
        }
    }
}

fn axes(attribute: &Attribute) -> Result<Vec<AxisSpec>> {
    let axes: Vec<AxisSpec> = attribute
        .parse_args_with(Punctuated::<_, Token![,]>::parse_terminated)?
        .into_iter()
        .collect();
    for (i, axis) in axes.iter().enumerate() {
        if let Some(name) =
            axis.name.as_ref().filter(|_| axes[..i].iter().any(|earlier| earlier.name == axis.name))
        {
            return Err(Error::new_spanned(name, format!("two axes are named `{name}`")));
        }
    }
    Ok(axes)
}
