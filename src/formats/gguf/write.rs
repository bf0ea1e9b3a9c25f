//! Writes version 3.

use super::{ALIGNMENT, MAGIC, NUMBERS, Value};
use crate::Result;
use crate::backend::Number;
use crate::files::Destination;
use std::path::Path;

fn put_text(to: &mut Vec<u8>, text: &str) {
    to.extend((text.len() as u64).to_le_bytes());
    to.extend(text.as_bytes());
}

impl Value {
    /// Appends the number of the type, then the value.
    fn put(&self, to: &mut Vec<u8>) {
        let array_of = |item_type: u32, len: usize| {
            [&9u32.to_le_bytes()[..], &item_type.to_le_bytes(), &(len as u64).to_le_bytes()].concat()
        };
        match self {
            Self::Integer(value) => to.extend([4, *value as u32].map(u32::to_le_bytes).as_flattened()),
            Self::Float(value) => to.extend([6, value.to_bits()].map(u32::to_le_bytes).as_flattened()),
            Self::Bool(value) => to.extend([7, 0, 0, 0, u8::from(*value)]),
            Self::Text(text) => {
                to.extend(8u32.to_le_bytes());
                put_text(to, text);
            }
            Self::Texts(texts) => {
                to.extend(array_of(8, texts.len()));
                texts.iter().for_each(|text| put_text(to, text));
            }
            Self::Floats(values) => {
                to.extend(array_of(6, values.len()));
                to.extend(values.iter().flat_map(|value| value.to_le_bytes()));
            }
            Self::Integers(values) => {
                to.extend(array_of(5, values.len()));
                to.extend(values.iter().flat_map(|value| value.to_le_bytes()));
            }
        }
    }
}

pub(crate) struct Writer<'a>(&'a mut dyn Destination);

impl<'a> Writer<'a> {
    /// Starts a file of tensors, whose shapes are given slowest dimension first.
    pub fn create(
        to: &'a mut dyn Destination,
        path: &Path,
        keys: &[(String, Value)],
        tensors: &[(String, Vec<usize>, Number)],
    ) -> Result<Self> {
        let mut header = [*MAGIC, 3u32.to_le_bytes()].concat();
        header.extend([tensors.len(), keys.len()].map(|count| (count as u64).to_le_bytes()).as_flattened());
        for (key, value) in keys {
            put_text(&mut header, key);
            value.put(&mut header);
        }
        let mut offset = 0;
        for (name, shape, number) in tensors {
            put_text(&mut header, name);
            header.extend((shape.len() as u32).to_le_bytes());
            header.extend(shape.iter().rev().flat_map(|&size| (size as u64).to_le_bytes()));
            let (id, ..) = NUMBERS.iter().find(|(_, known, _)| known == number).expect("every type is listed");
            header.extend(id.to_le_bytes());
            header.extend((offset as u64).to_le_bytes());
            offset += (number.bytes_of(shape.iter().product::<usize>() as u64) as usize).next_multiple_of(ALIGNMENT);
        }
        to.begin(path)?;
        let mut writer = Self(to);
        writer.write_aligned(&header)?;
        Ok(writer)
    }

    /// Writes the next tensor.
    pub fn write_aligned(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.write(bytes)?;
        self.0.write(&[0; ALIGNMENT][..bytes.len().wrapping_neg() % ALIGNMENT])
    }

    pub fn commit(self) -> Result<()> {
        self.0.commit()
    }
}
