//! Splits a rule's text into tokens.

/// The error states the cause and its fix; `from_str` adds the text.
pub(super) type ParseResult<T> = Result<T, String>;

/// Pasted text has byte order marks and zero-width spaces, which are not Unicode white space.
pub(super) fn is_space(character: char) -> bool {
    character.is_whitespace() || matches!(character, '\u{feff}' | '\u{200b}' | '\u{2060}')
}

fn is_number_part(character: char) -> bool {
    character.is_ascii_digit() || matches!(character, '_' | ',' | '.')
}

/// The unread text. It never starts with white space.
#[derive(Clone, Copy)]
pub(super) struct Scanner<'t>(&'t str);

impl<'t> Scanner<'t> {
    pub fn new(text: &'t str) -> Self {
        Self(text.trim_start_matches(is_space))
    }

    pub fn rest(&self) -> &'t str {
        self.0
    }

    /// Runs `parse`, and consumes nothing if it returns `None`.
    pub fn try_take<T>(&mut self, parse: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let mut lookahead = *self;
        let value = parse(&mut lookahead)?;
        *self = lookahead;
        Some(value)
    }

    pub fn take_number(&mut self) -> &'t str {
        self.take_while(is_number_part)
    }

    /// A number, with any `k` or `M` that directly follows it.
    pub fn take_count(&mut self) -> &'t str {
        let suffix = self.0.trim_start_matches(is_number_part);
        let length = self.0.len() - suffix.len();
        let after_multiplier = suffix.strip_prefix(['k', 'K', 'M']).filter(|_| length > 0);
        let has_multiplier = after_multiplier.is_some_and(|s| !s.starts_with(char::is_alphabetic));
        self.take_bytes(length + usize::from(has_multiplier))
    }

    /// Letters, in lower case.
    pub fn take_word(&mut self) -> String {
        self.take_while(char::is_alphabetic).to_ascii_lowercase()
    }

    /// Everything up to the next white space.
    pub fn take_token(&mut self) -> &'t str {
        self.take_while(|character| !is_space(character))
    }

    pub fn take_keyword(&mut self, keyword: &str) -> bool {
        self.try_take(|scanner| (scanner.take_word() == keyword).then_some(())).is_some()
    }

    pub fn take_symbol(&mut self, symbol: char) -> bool {
        self.0.strip_prefix(symbol).map(|rest| *self = Self::new(rest)).is_some()
    }

    fn take_while(&mut self, predicate: impl Fn(char) -> bool) -> &'t str {
        self.take_bytes(self.0.len() - self.0.trim_start_matches(predicate).len())
    }

    fn take_bytes(&mut self, length: usize) -> &'t str {
        let (token, rest) = self.0.split_at(length);
        *self = Self::new(rest);
        token
    }
}
