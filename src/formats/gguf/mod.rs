//! GGUF, llama.cpp's format: keys with values, and then tensors.

mod read;
mod settings;
mod write;

pub(crate) use read::{GgufFile, TensorInfo};
pub(crate) use settings::{ROPE_DIVISORS, architecture_name, config_of, keys_of, llama_cpps_score_divisor};
pub(crate) use write::Writer;

use crate::Result;
use crate::backend::Number;
use crate::error::error;
use std::collections::BTreeMap;

const MAGIC: &[u8; 4] = b"GGUF";
/// Of the tensors, unless a key gives another.
const ALIGNMENT: usize = 32;

/// The types of tensor that we have, by their ids.
const NUMBERS: [(u32, Number, &str); 12] = [
    (0, Number::F32, "F32"),
    (1, Number::F16, "F16"),
    (30, Number::Bf16, "BF16"),
    (8, Number::Q8, "Q8_0"),
    (2, Number::Q4, "Q4_0"),
    (3, Number::Q4_1, "Q4_1"),
    (6, Number::Q5_0, "Q5_0"),
    (7, Number::Q5_1, "Q5_1"),
    (12, Number::Q4K, "Q4_K"),
    (13, Number::Q5K, "Q5_K"),
    (14, Number::Q6K, "Q6_K"),
    (39, Number::Fp4, "MXFP4"),
];

/// Whole numbers of every size are read as one type, and so are floats.
#[derive(Debug, PartialEq)]
pub(crate) enum Value {
    /// It is written in 32 bits without sign.
    Integer(i64),
    Float(f32),
    Bool(bool),
    Text(String),
    /// A list of bools is read as one of these.
    Integers(Vec<i32>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl From<usize> for Value {
    fn from(size: usize) -> Self {
        Self::Integer(size as i64)
    }
}

#[derive(Default)]
pub(crate) struct Keys(BTreeMap<String, Value>);

impl Keys {
    pub fn value(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    /// `None` if the key is absent, and an error if `take` has no use for its value.
    fn get<'a, T>(&'a self, key: &str, wanted: &str, take: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        self.value(key).map(|value| take(value).ok_or_else(|| error!(Input, "`{key}` is not {wanted}"))).transpose()
    }

    pub fn size(&self, key: &str) -> Result<Option<usize>> {
        let take = |value: &_| if let &Value::Integer(size) = value { u32::try_from(size).ok() } else { None };
        Ok(self.get(key, "one whole number from 0 to 2³² − 1", take)?.map(|size| size as usize))
    }

    pub fn float(&self, key: &str) -> Result<Option<f32>> {
        self.get(key, "a float", |value| if let &Value::Float(float) = value { Some(float) } else { None })
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.get(key, "true or false", |value| if let &Value::Bool(flag) = value { Some(flag) } else { None })
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.get(key, "a text", |value| if let Value::Text(text) = value { Some(&text[..]) } else { None })
    }

    pub fn integers(&self, key: &str) -> Result<Option<&[i32]>> {
        self.get(
            key,
            "a list of whole numbers",
            |value| if let Value::Integers(list) = value { Some(&list[..]) } else { None },
        )
    }

    pub fn floats(&self, key: &str) -> Result<Option<&[f32]>> {
        self.get(key, "a list of floats", |value| if let Value::Floats(list) = value { Some(&list[..]) } else { None })
    }

    pub fn texts(&self, key: &str) -> Result<Option<&[String]>> {
        self.get(key, "a list of texts", |value| if let Value::Texts(list) = value { Some(&list[..]) } else { None })
    }

    /// With one of the methods above, for a key that must be there.
    pub fn needed<'a, T>(&'a self, key: &str, get: fn(&'a Self, &str) -> Result<Option<T>>) -> Result<T> {
        get(self, key)?.ok_or_else(|| error!(Input, "the key `{key}` is missing"))
    }
}
