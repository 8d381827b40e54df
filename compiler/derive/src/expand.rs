//! Writes the trait implementations.

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::{Generics, Ident, parse_quote, spanned::Spanned};

use crate::{
    crate_path::crate_path,
    parse::{Field, Struct, Variant},
};

fn mentions(tokens: TokenStream, test: &dyn Fn(&Ident) -> bool) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(ident) => test(&ident),
        TokenTree::Group(group) => mentions(group.stream(), test),
        _ => false,
    })
}

impl Struct<'_> {
    /// A bound on a recursive field would send the compiler in circles.
    fn is_recursive(&self, field: &Field<'_>) -> bool {
        mentions(field.ty.to_token_stream(), &|ident| ident == "Self" || *ident == self.input.ident)
    }

    /// The struct's generics, with what makes it a `Tree`.
    fn tree_generics(&self, zmlc: &TokenStream) -> Generics {
        let mut generics = self.input.generics.clone();
        let is_parameter = |ident: &Ident| {
            self.input.generics.type_params().any(|parameter| parameter.ident == *ident)
        };
        for field in self.fields() {
            let ty = field.ty;
            if mentions(ty.to_token_stream(), &is_parameter) && !self.is_recursive(field) {
                let bound = if field.value.is_some() {
                    quote!(::core::clone::Clone)
                } else {
                    quote!(#zmlc::Tree)
                };
                generics.make_where_clause().predicates.push(parse_quote!(#ty: #bound));
            }
        }
        generics
    }
}

impl Variant<'_> {
    /// How a value of it is written.
    fn path(&self) -> TokenStream {
        self.name.map_or(quote!(Self), |name| quote!(Self::#name))
    }
}

pub fn tree(parsed: &Struct<'_>) -> TokenStream {
    let (zmlc, name) = (crate_path(), &parsed.input.ident);
    let generics = parsed.tree_generics(&zmlc);
    let (parameters, arguments, bounds) = generics.split_for_impl();
    let walk = Ident::new("walk", Span::call_site());
    let arms = parsed.variants.iter().map(|variant| {
        let (path, members) = (variant.path(), variant.fields.iter().map(|it| &it.member));
        let values = Vec::from_iter((0..variant.fields.len()).map(|at| format_ident!("field{at}")));
        let fields = variant.fields.iter().zip(&values).map(|(field, value)| {
            let (member, name, ty) = (&field.member, field.name(), field.ty);
            match field.value {
                Some(_) => quote_spanned!(ty.span()=> #member: <#ty as ::core::clone::Clone>::clone(#value)),
                None => quote_spanned!(ty.span()=> #member: #walk.field::<#ty>(#name, #value)),
            }
        });
        quote!(#path { #(#members: #values),* } => #path { #(#fields),* })
    });
    quote! {
        #[automatically_derived]
        impl #parameters #zmlc::Tree for #name #arguments #bounds {
            #[allow(unused_variables)]
            fn map_tensors(&self, #walk: &mut #zmlc::Walk<'_>) -> Self {
                match self { #(#arms),* }
            }
        }

        #[automatically_derived]
        impl #parameters #zmlc::Spec for #name #arguments #bounds {
            type Traced = Self;

            fn placeholders(self) -> Self {
                self
            }
        }
    }
}

pub fn module(parsed: &Struct<'_>) -> TokenStream {
    let (zmlc, name) = (crate_path(), &parsed.input.ident);
    let generics = parsed.tree_generics(&zmlc);
    let (parameters, arguments, bounds) = generics.split_for_impl();
    let (tree, loader) = (tree(parsed), (!parsed.custom_load).then(|| loader(parsed, &zmlc)));
    quote! {
        #tree
        #loader

        #[automatically_derived]
        impl #parameters #zmlc::Module for #name #arguments #bounds {}
    }
}

fn loader(parsed: &Struct<'_>, zmlc: &TokenStream) -> TokenStream {
    let (name, mut generics) = (&parsed.input.ident, parsed.tree_generics(zmlc));
    // Without a config type of its own, a module takes any config that all its fields take.
    let config = parsed.config.clone().unwrap_or_else(|| {
        generics.params.push(parse_quote!(__Config));
        parse_quote!(__Config)
    });
    for field in parsed.fields() {
        if field.value.is_none()
            && field.config.is_none()
            && field.each.is_none()
            && !parsed.is_recursive(field)
        {
            let ty = field.ty;
            generics
                .make_where_clause()
                .predicates
                .push(parse_quote!(#ty: #zmlc::FromWeights<#config>));
        }
    }
    let (parameters, _, bounds) = generics.split_for_impl();
    let (_, arguments, _) = parsed.input.generics.split_for_impl();
    let branches = parsed.variants.iter().map(|variant| {
        let fields = variant.fields.iter().map(|field| {
            let (member, value) = (
                &field.member,
                field.value.as_ref().map_or_else(|| load(field, zmlc), ToTokens::to_token_stream),
            );
            quote!(#member: #value)
        });
        let (path, when) = (variant.path(), variant.when.iter());
        quote!(#(if #when)* { #path { #(#fields),* } })
    });
    quote! {
        #[automatically_derived]
        impl #parameters #zmlc::FromWeights<#config> for #name #arguments #bounds {
            #[allow(unused_variables, unused_braces)]
            fn load(weights: &#zmlc::Weights, config: &#config) -> #zmlc::Result<Self> {
                ::core::result::Result::Ok(#(#branches)else*)
            }
        }
    }
}

fn load(field: &Field<'_>, zmlc: &TokenStream) -> TokenStream {
    let (ty, name) = (field.ty, field.name());
    let path = field.rename.as_ref().map_or(quote!(#name), ToTokens::to_token_stream);
    let scope = match &field.tied {
        Some(tied) => quote!(#zmlc::__derive::own_or_tied(weights.at(#path), weights.at(#tied))),
        None => quote!(weights.at(#path)),
    };
    let config = field.config.as_ref().map_or(quote!(config), |config| quote!(&#config));
    let mut value = match (&field.each, &field.len) {
        (Some(configs), _) => quote!(#zmlc::__derive::load_each(&#scope, &#configs)?),
        (_, Some(len)) => quote!(#zmlc::__derive::load_vec(&#scope, #config, #len)?),
        _ => quote!(<#ty as #zmlc::FromWeights<_>>::load(&#scope, #config)?),
    };
    if let Some(axes) = &field.axes {
        let optional = |value: Option<TokenStream>| match value {
            Some(value) => quote!(::core::option::Option::Some(#value)),
            None => quote!(::core::option::Option::None),
        };
        let names = axes.iter().map(|axis| {
            optional(axis.name.as_ref().map(|name| name.to_string().into_token_stream()))
        });
        let sizes =
            axes.iter().map(|axis| optional(axis.size.as_ref().map(ToTokens::to_token_stream)));
        value =
            quote!(#zmlc::__derive::with_axes::<#ty>(#value, weights, &[#((#names, #sizes)),*])?);
    }
    if let Some(axis) = &field.split {
        value = quote!(<#ty as #zmlc::Tree>::split_along(&#value, #axis));
    }
    match &field.map {
        Some(map) => quote!(#zmlc::__derive::apply::<#ty>(#value, #map)),
        None => value,
    }
}
