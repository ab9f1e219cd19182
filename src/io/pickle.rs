//! Python's pickle format, read as data. Nothing is imported or called: calls are only recorded.

use std::ops::Range;

/// An index into the list of all objects. A flat list avoids recursion, however deep the nesting.
pub type Id = usize;

#[derive(Debug)]
pub enum Object {
    Integer(i64),
    Boolean(bool),
    /// A string, and the byte range of its UTF-8 in the pickle.
    Text(String, Range<usize>),
    /// The byte range in the pickle.
    Bytes(Range<usize>),
    /// A tuple, a list or a set.
    Items(Vec<Id>),
    /// `module.name`
    Global(String),
    /// A dict, or the result of a call, with the items that were then set on it. Keys and values alternate in `pairs`.
    Built {
        call: Option<(Id, Id)>,
        pairs: Vec<Id>,
        /// The argument of `__setstate__`.
        state: Option<Id>,
    },
    /// A reference to something outside the pickle.
    Persistent(Id),
    /// Anything that runner does not need.
    Other,
}

#[derive(Default)]
struct Machine<'a> {
    /// What is left of the pickle.
    input: &'a [u8],
    /// The size of the whole.
    size: usize,
    objects: Vec<Object>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: std::collections::HashMap<u64, Id>,
}

/// Returns all objects and the id of the root, or the byte offset at which parsing failed.
pub fn parse(input: &[u8]) -> Result<(Vec<Object>, Id), usize> {
    let mut machine = Machine { input, size: input.len(), ..Machine::default() };
    loop {
        let offset = machine.offset();
        match machine.take(1).ok_or(offset)?[0] {
            b'.' => return Ok((machine.objects, machine.stack.pop().ok_or(offset)?)),
            opcode => machine.execute(opcode).ok_or(offset)?,
        }
    }
}

impl<'a> Machine<'a> {
    fn offset(&self) -> usize {
        self.size - self.input.len()
    }

    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.input.split_off(..count)
    }

    fn number(&mut self, bytes: usize) -> Option<u64> {
        Some(self.take(bytes)?.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
    }

    /// Reads bytes that are prefixed by their length, which takes `prefix` bytes.
    fn counted(&mut self, prefix: usize) -> Option<&'a [u8]> {
        let count = self.number(prefix)?;
        self.take(count.try_into().ok()?)
    }

    fn text(&mut self, prefix: usize) -> Option<Object> {
        let bytes = self.counted(prefix)?;
        Some(Object::Text(String::from_utf8_lossy(bytes).into(), self.offset() - bytes.len()..self.offset()))
    }

    fn bytes(&mut self, prefix: usize) -> Option<Object> {
        let count = self.counted(prefix)?.len();
        Some(Object::Bytes(self.offset() - count..self.offset()))
    }

    fn line(&mut self) -> Option<String> {
        let line = self.take(self.input.iter().position(|&byte| byte == b'\n')? + 1)?;
        Some(String::from_utf8_lossy(line).trim_end().into())
    }

    fn pop(&mut self, count: usize) -> Option<Vec<Id>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn pop_to_mark(&mut self) -> Option<Vec<Id>> {
        let mark = self.marks.pop()?;
        self.pop(self.stack.len().checked_sub(mark)?)
    }

    /// Adds to the container on top of the stack.
    fn fill(&mut self, more: Vec<Id>) -> Option<()> {
        if let Object::Items(all) | Object::Built { pairs: all, .. } =
            &mut self.objects[*self.stack.last()?]
        {
            all.extend(more);
        }
        Some(())
    }

    /// Pops the top of the stack, and makes it the state of the object below.
    fn build(&mut self) -> Option<()> {
        let given = self.stack.pop()?;
        if let Object::Built { state, .. } = &mut self.objects[*self.stack.last()?] {
            *state = Some(given);
        }
        Some(())
    }

    /// The binary opcodes, of protocols 2 to 5.
    fn execute(&mut self, opcode: u8) -> Option<()> {
        let object = match opcode {
            0x80 => return self.take(1).map(drop),       // PROTO
            0x95 => return self.take(8).map(drop),       // FRAME
            b'0' => return self.pop(1).map(drop),        // POP
            b'b' => return self.build(),                 // BUILD
            b'1' => return self.pop_to_mark().map(drop), // POP_MARK
            b'(' => {
                self.marks.push(self.stack.len());
                return Some(());
            }
            b'q' | b'r' | 0x94 => {
                // BINPUT, LONG_BINPUT, MEMOIZE
                let index = if opcode == 0x94 {
                    self.memo.len() as u64
                } else {
                    self.number(if opcode == b'q' { 1 } else { 4 })?
                };
                self.memo.insert(index, *self.stack.last()?);
                return Some(());
            }
            b'h' | b'j' => {
                // BINGET, LONG_BINGET
                let index = self.number(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&index)?);
                return Some(());
            }
            b'a' => return self.pop(1).and_then(|more| self.fill(more)), // APPEND
            b's' => return self.pop(2).and_then(|more| self.fill(more)), // SETITEM
            b'e' | b'u' | 0x90 => return self.pop_to_mark().and_then(|more| self.fill(more)), // APPENDS, SETITEMS, ADDITEMS
            b'N' => Object::Other,                                                            // NONE
            0x88 | 0x89 => Object::Boolean(opcode == 0x88), // NEWTRUE, NEWFALSE
            b'G' => self.take(8).map(|_| Object::Other)?,   // BINFLOAT
            b'C' => self.bytes(1)?,                         // SHORT_BINBYTES
            b'B' => self.bytes(4)?,                         // BINBYTES
            0x8b => self.counted(4).map(|_| Object::Other)?, // LONG4
            0x8e | 0x96 => self.bytes(8)?,                  // BINBYTES8, BYTEARRAY8
            b'K' => Object::Integer(self.number(1)? as i64),
            b'M' => Object::Integer(self.number(2)? as i64),
            b'J' => Object::Integer((self.number(4)? as i32).into()),
            0x8a => match self.number(1)? as usize {
                // LONG1
                size @ 1..=8 => {
                    Object::Integer((self.number(size)? as i64) << (64 - 8 * size) >> (64 - 8 * size))
                }
                size => self.take(size).map(|_| Object::Other)?,
            },
            0x8c | b'U' => self.text(1)?,
            b'X' | b'T' => self.text(4)?,
            0x8d => self.text(8)?,
            b')' | b']' | 0x8f => Object::Items(Vec::new()),
            0x85..=0x87 => Object::Items(self.pop(usize::from(opcode - 0x84))?), // TUPLE1 to TUPLE3
            b't' | b'l' | 0x91 => Object::Items(self.pop_to_mark()?),
            b'}' => Object::Built { call: None, pairs: Vec::new(), state: None },
            b'c' => Object::Global(format!("{}.{}", self.line()?, self.line()?)),
            0x93 => match self.pop(2)?.iter().map(|&id| &self.objects[id]).collect::<Vec<_>>()[..] {
                // STACK_GLOBAL
                [Object::Text(module, _), Object::Text(name, _)] if module.len() + name.len() < 1024 => {
                    Object::Global(format!("{module}.{name}"))
                }
                _ => return None,
            },
            b'R' | 0x81 | 0x92 => {
                // REDUCE, NEWOBJ, NEWOBJ_EX
                let parts = self.pop(if opcode == 0x92 { 3 } else { 2 })?;
                Object::Built { call: Some((parts[0], parts[1])), pairs: Vec::new(), state: None }
            }
            b'Q' => Object::Persistent(self.stack.pop()?),
            _ => return None,
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Some(())
    }
}
