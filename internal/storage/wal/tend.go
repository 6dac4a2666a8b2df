package wal

import (
	"context"
	"sync"
	"time"
)

// relieveEvery is how long retired segments may keep their room on a disk that has filled.
const relieveEvery = time.Second

// Tend does one chore in each directory, if there is one: it makes a segment ahead of need, or removes
// a retired one. A log that nobody tends makes each segment while a record waits, and removes none before Close.
// Any goroutine may call it, but not beside Close. An error comes from a later Append.
func (l *Log) Tend() {
	for _, d := range l.dirs {
		d.stock.tend()
	}
}

// TendInBackground does the chores as they come up, from after a pause until Close. Each directory gets goroutines
// of its own, so that one does not wait for the other's disk.
func (l *Log) TendInBackground(pause time.Duration) {
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	for _, d := range l.dirs {
		running.Go(func() {
			select {
			case <-time.After(pause):
			case <-ctx.Done():
			}
			for ctx.Err() == nil {
				if !d.stock.tend() {
					select {
					case <-d.stock.chores:
					case <-ctx.Done():
					}
				}
			}
		})
		running.Go(func() {
			for {
				select {
				case <-time.After(relieveEvery):
					d.stock.relieve()
				case <-ctx.Done():
					return
				}
			}
		})
	}
	l.stopTending = func() {
		stop()
		for _, d := range l.dirs {
			d.stock.enough.Store(segmentHeaderBytes)
		}
		running.Wait()
	}
}
