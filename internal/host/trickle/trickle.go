// Package trickle hands a large file to its disk a little at a time.
//
// Left alone, the page cache collects such a file and then fills the disk's queue with it, and every
// sync of the log waits behind that. Trickling also bounds the file's dirty pages, which count against
// a memory limit. It makes nothing durable, and does nothing on systems other than Linux.
package trickle

import "os"

// StepBytes is what a record of the log may find ahead of it in the disk's queue, for each such file.
const StepBytes = 512 << 10

// A File is one that grows at its end.
type File struct {
	file          *os.File
	written, sent int64
}

// New returns a File for one that is empty so far.
func New(file *os.File) *File { return &File{file: file} }

// Write appends to the file.
func (f *File) Write(p []byte) (int, error) {
	n, err := f.file.Write(p)
	if err != nil {
		return n, err
	}
	return n, f.GrewTo(f.written + int64(n))
}

// GrewTo is for a file that is written in some other way. It returns once the disk has all but the last step.
func (f *File) GrewTo(size int64) error {
	for f.written = size; f.sent+StepBytes <= size; {
		f.sent += StepBytes
		if err := send(f.file, f.sent); err != nil {
			return &os.PathError{Op: "write", Path: f.file.Name(), Err: err}
		}
	}
	return nil
}
