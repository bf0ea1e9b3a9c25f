//! A line of a graph's file as fields, and a field as a vertex's id.

use crate::Result;
use crate::error::error;

/// Any further columns are ignored.
pub(super) const MOST_COLUMNS: usize = 4096;
/// Beyond this, a float no longer holds every whole number.
const EXACT_IN_A_FLOAT: u64 = 1 << 53;
/// What spreadsheets and `%g` keep of a long number.
const ROUNDED_DIGITS: usize = 6;

/// The fields between each `separator` or, with none, between runs of blanks. They keep their quotes.
pub(super) fn split(line: &str, separator: Option<char>) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    let parts = line.split(move |c: char| {
        is_quoted ^= c == '"';
        !is_quoted && separator.map_or(c.is_ascii_whitespace(), |separator| c == separator)
    });
    parts.filter(move |field| separator.is_some() || !field.is_empty()).map(str::trim)
}

pub(super) fn unquoted(field: &str) -> &str {
    field.trim_matches([' ', '"'])
}

/// The first separator on a line splits it all, so that a decimal comma further on does no harm.
pub(super) fn first_separator(line: &str) -> Option<char> {
    let line = line.trim_start_matches(' ');
    let unquoted = line.strip_prefix('"').and_then(|rest| rest.split_once('"')).map_or(line, |(_, rest)| rest);
    let after_first = unquoted.trim_start_matches(|c| !matches!(c, ' ' | '\t' | ',' | ';'));
    after_first.trim_start_matches(' ').chars().next().filter(|c| matches!(c, ',' | ';'))
}

/// A whole number, also as programs write one that they held as a float: `7.0`, `7.000e+00` or `1e+05`.
pub(super) fn whole_number(field: &str) -> Option<u64> {
    field.parse().ok().or_else(|| {
        let (mantissa, exponent) = field.split_once(['e', 'E']).map_or((field, None), |(m, e)| (m, Some(e)));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let digits = [whole, fraction].concat();
        let point = whole.len().checked_add_signed(exponent.map_or(Ok(0), str::parse::<i8>).ok()?.into())?;
        let (kept, dropped) = digits.split_at_checked(point.min(digits.len()))?;
        let zeros = (point - kept.len()) as u32;
        let value = kept.parse::<u64>().ok()?.checked_mul(10u64.checked_pow(zeros)?)?;
        let may_be_rounded =
            exponent.is_some() && (value > EXACT_IN_A_FLOAT || (zeros > 0 && digits.len() == ROUNDED_DIGITS));
        (dropped.bytes().all(|digit| digit == b'0') && !may_be_rounded).then_some(value)
    })
}

/// The whole number in a field that holds `what`.
pub(super) fn number(field: Option<&str>, what: &str) -> Result<u64> {
    let field =
        field.map(unquoted).filter(|field| !field.is_empty()).ok_or_else(|| error!(Input, "{what} is missing"))?;
    whole_number(field).ok_or_else(|| {
        let is_whole =
            field.contains(['e', 'E']) && field.parse::<f64>().is_ok_and(|value| value > 0.0 && value.fract() == 0.0);
        let why = if is_whole {
            "which may have been rounded; write every digit"
        } else {
            "not a whole number from 0 to 2^64 - 1"
        };
        error!(Input, "{what} is `{}`, {why}", crate::progress::printable(&field[..field.floor_char_boundary(40)]))
    })
}
